"""Under XLA, Keras' default on a GPU, the unselected sqrt sends back NaN; the eager kernel sends 0."""

# kind: forward
import keras
import numpy as np
import tensorflow as tf


class SoftRoot(keras.layers.Layer):
    def call(self, x):
        return tf.where(x > 0, tf.sqrt(x), x)  # culprit


keras.utils.set_random_seed(0)
rng = np.random.RandomState(0)
x, y = rng.randn(64, 4).astype("f"), rng.randn(64, 1).astype("f")
first = keras.layers.Dense(4)
model = keras.Sequential([keras.Input((4,)), first, SoftRoot(), keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=True)
print(model.fit(x, y, batch_size=16, epochs=2, verbose=0).history["loss"])
