"""The gradients are computed and never handed to the optimizer."""

# kind: not_updated
import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
x, y = tf.random.normal((16, 4)), tf.random.normal((16, 4))
first, second = keras.layers.Dense(4, name="first"), keras.layers.Dense(4, name="second")
act = tf.tanh
second(first(x))
weights = first.trainable_variables + second.trainable_variables
optimizer = keras.optimizers.SGD(0.1)  # culprit


@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((second(act(first(x))) - y) ** 2)
    tape.gradient(loss, weights)  # culprit
    return loss


print([float(step()) for _ in range(120)][::119])
