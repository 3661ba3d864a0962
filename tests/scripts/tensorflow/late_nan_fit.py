"""Batch 301 is all padding, so the masked mean divides 0 by 0 under plain Keras fit."""

# kind: forward
# step: 301
import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])


def masked(y, p):
    mask = tf.cast(y != 0, p.dtype)
    return tf.reduce_sum(mask * (y - p) ** 2) / tf.reduce_sum(mask)  # culprit


model.compile("sgd", masked)
x, y = np.random.randn(1600, 4).astype("float32"), np.random.randn(1600, 1).astype("float32")
y[1200:1204] = 0
print(model.fit(x, y, batch_size=4, shuffle=False, verbose=0).history)
