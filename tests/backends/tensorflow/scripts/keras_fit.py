"""Keras' own training loop, with a custom layer in the middle."""

import sys

import keras
import numpy as np
import tensorflow as tf


class Quantise(keras.layers.Layer):
    def call(self, x):
        if "--faulty" in sys.argv:
            return tf.round(x * 4) / 4  # culprit
        return x + tf.stop_gradient(tf.round(x * 4) / 4 - x)


keras.utils.set_random_seed(0)
x = np.random.normal(size=(64, 4)).astype("float32")
layers = [keras.layers.Dense(6), keras.layers.BatchNormalization(), Quantise(), keras.layers.Dropout(0.1)]
model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=True)
history = model.fit(x, x[:, 0] > 0, batch_size=8, epochs=2, validation_split=0.25, verbose=0)
print(history.history, [weight.tobytes().hex() for weight in model.get_weights()])
