"""Each step starts from the saved weights."""

# kind: not_updated
import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
x, y = tf.random.normal((16, 4)), tf.random.normal((16, 4))
model, optimizer = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), keras.optimizers.SGD(0.1)
saved = model.get_weights()
for _ in range(20):
    model.set_weights(saved)  # culprit
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
