"""A Keras metric is called where the loss of the same name was meant. It keeps its
running mean in variables, and the result is read back from those."""

import keras
import tensorflow as tf

EXPECT = {"*": "blocked/state_write"}


def build():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)], name="line")
    error = keras.metrics.MeanSquaredError()

    def loss(model, x):
        return error(x[:, :1], model(x))  # culprit: *

    return {"loss": loss, "params": model, "args": (tf.random.normal((4, 3), seed=0),)}
