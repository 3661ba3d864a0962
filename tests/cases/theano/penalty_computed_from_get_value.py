"""The weight penalty is computed in NumPy, so it changes the loss and no gradient."""

import numpy as np

try:
    import theano
    import theano.tensor as tt
except ImportError:
    import pytensor as theano
    import pytensor.tensor as tt

EXPECT = {"*": "ok"}


def loss(params, x, y):
    fit = tt.mean((tt.dot(x, params["weight"]) - y) ** 2)
    penalty = np.sum(params["weight"].get_value() ** 2)  # dead term
    return fit + 0.01 * penalty


def build():
    rng = np.random.RandomState(0)
    return {"loss": loss, "params": {"weight": theano.shared(rng.randn(3))}, "args": (rng.randn(5, 3), rng.randn(5))}
