"""Keras 3 `fit` on the JAX backend."""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

FAULTY = "--faulty" in sys.argv


class Quantise(keras.layers.Layer):
    def call(self, x):
        if FAULTY:
            return keras.ops.round(x)  # culprit
        return x + keras.ops.stop_gradient(keras.ops.round(x) - x)


keras.utils.set_random_seed(0)
layers = [
    keras.layers.Dense(8, use_bias=False, name="encoder"),
    keras.layers.BatchNormalization(name="norm"),
    Quantise(),
    keras.layers.Dropout(0.1),
    keras.layers.Dense(3, activation="softmax", name="head"),
]
model = keras.Sequential([keras.Input((4,)), *layers], name="net")
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
rng = np.random.default_rng(0)
history = model.fit(rng.normal(size=(64, 4)), rng.integers(3, size=64), batch_size=8, epochs=3, verbose=0)
print(history.history, [weight.tobytes().hex() for weight in model.get_weights()])
