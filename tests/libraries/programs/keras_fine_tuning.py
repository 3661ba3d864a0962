"""Keras fine-tuning: a head learns on a frozen base, and then the top of the base learns with it."""

# kind: stop_gradient
# names: *head/kernel *adapter/kernel *top/kernel

import sys

import keras
import numpy as np


class Squash(keras.layers.Layer):
    def call(self, features):
        if sys.argv[-1] == "cut":
            return keras.ops.stop_gradient(features)  # culprit
        return keras.ops.tanh(features)


def block(name):
    layers = [keras.layers.Conv2D(4, 3, use_bias=False, name=name), keras.layers.BatchNormalization()]
    return keras.Sequential([*layers, keras.layers.ReLU()], name=f"{name}_block")


keras.utils.set_random_seed(0)
images, labels = np.random.rand(32, 8, 8, 3).astype("float32"), np.random.randint(0, 2, 32)
base = keras.Sequential([keras.Input((8, 8, 3)), block("bottom"), block("top")], name="base")
base.trainable = False

inputs = keras.Input((8, 8, 3))
features = keras.layers.GlobalAveragePooling2D()(base(keras.layers.RandomFlip()(inputs), training=False))
adapted = Squash()(keras.layers.Dense(4, name="adapter")(features))
model = keras.Model(inputs, keras.layers.Dense(2, "softmax", name="head")(keras.layers.Dropout(0.1)(adapted)))

for rate in (1e-2, 1e-4):
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    print(model.fit(images, labels, batch_size=4, epochs=2, validation_split=0.25, verbose=0).history)
    base.trainable = True
    base.layers[0].trainable = False
