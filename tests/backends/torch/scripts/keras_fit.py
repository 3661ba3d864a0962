"""Run with KERAS_BACKEND=torch."""

import sys

import keras
import numpy as np

keras.utils.set_random_seed(0)
inputs = keras.Input((4,))
h = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization()(keras.layers.Dense(8, "tanh")(inputs)))
if "faulty" in sys.argv:
    h = keras.ops.stop_gradient(h)  # culprit
model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(h))
model.compile("adamw", "sparse_categorical_crossentropy", metrics=["accuracy"])
x, y = np.random.randn(40, 4), np.random.randint(3, size=40)
print(model.fit(x, y, batch_size=8, epochs=4, validation_split=0.2, verbose=0).history)
