"""The learning rate is too high: gradients grow until they overflow."""

# kind: exploding
import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
x, y = tf.random.normal((16, 4)), tf.random.normal((16, 4))
first, second = keras.layers.Dense(4, name="first"), keras.layers.Dense(4, name="second")
act = tf.tanh
second(first(x))
weights = first.trainable_variables + second.trainable_variables
optimizer = keras.optimizers.SGD(10.0)  # culprit


@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((second(act(first(x))) - y) ** 2)
    grads = tape.gradient(loss, weights)
    optimizer.apply_gradients(zip(grads, weights, strict=True))  # culprit
    return loss


print([float(step()) for _ in range(120)][::119])
