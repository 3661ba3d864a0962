"""An attack on a model whose preprocessing rounds the image."""

# kind: non_differentiable
import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
image = tf.random.uniform((2, 3))
with tf.GradientTape() as tape:
    tape.watch(image)
    quantised = tf.round(image * 255) / 255  # culprit
    loss = tf.reduce_sum(model(quantised))
print(image + 0.1 * tf.sign(tape.gradient(loss, image)))
