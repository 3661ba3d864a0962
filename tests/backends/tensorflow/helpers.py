import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe

from tests.support import problems

both_modes = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])


def the_problem(report, kind):
    assert [finding.kind for finding in problems(report)] == [kind], report
    return problems(report)[0]


def patchable_state():
    owners = [pywrap_tfe, np, tf.GradientTape, *type(tf.constant(0)).__mro__, *type(tf.function(abs)).__mro__]
    return [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
