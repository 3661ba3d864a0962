"""Run with KERAS_BACKEND=torch."""

import sys

import keras
import numpy as np


class Gate(keras.layers.Layer):
    def call(self, x):
        if "faulty" in sys.argv:
            return keras.ops.stop_gradient(x)  # culprit
        return x


keras.utils.set_random_seed(0)
layers = [keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), Gate()]
model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(3, "softmax")])
model.compile("adamw", "sparse_categorical_crossentropy", metrics=["accuracy"])
x, y = np.random.randn(40, 4), np.random.randint(3, size=40)
print(model.fit(x, y, batch_size=8, epochs=4, validation_split=0.2, verbose=0).history)
