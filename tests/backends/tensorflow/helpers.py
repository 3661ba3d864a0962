import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe

from tests.support import problems

IS_KERAS_3 = hasattr(keras, "Layer")
if IS_KERAS_3:
    import tf_keras as keras_2
else:
    keras_2 = keras

needs_keras_3 = pytest.mark.skipif(not IS_KERAS_3, reason="needs Keras 3")
each_keras = pytest.mark.parametrize("library", dict.fromkeys([keras, keras_2]), ids=lambda m: m.__name__)
both_modes = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])


def the_problem(report, kind):
    assert [finding.kind for finding in problems(report)] == [kind], report
    return problems(report)[0]


def name_of(weight):
    return weight.path if hasattr(weight, "path") else weight.name.removesuffix(":0")


def update(optimizer, tape, loss, variables):
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


def patchable_state():
    owners = [pywrap_tfe, np, tf.GradientTape, *type(tf.constant(0)).__mro__, *type(tf.function(abs)).__mro__]
    return [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
