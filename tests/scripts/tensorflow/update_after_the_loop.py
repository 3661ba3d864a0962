"""The update has lost one level of indentation."""

# kind: not_updated
import keras
import tensorflow as tf

keras.utils.set_random_seed(0)
x, y = tf.random.normal((16, 4)), tf.random.normal((16, 4))
layer, optimizer = keras.layers.Dense(4), keras.optimizers.SGD(0.1)
for _ in range(30):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((layer(x) - y) ** 2)
    gradients = tape.gradient(loss, layer.trainable_variables)
optimizer.apply(gradients, layer.trainable_variables)  # culprit
