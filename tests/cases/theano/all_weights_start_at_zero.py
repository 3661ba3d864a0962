"""Two layers both start at zero, so each stops the other's gradient for good."""

import numpy as np

try:
    import theano
    import theano.tensor as tt
except ImportError:
    import pytensor as theano
    import pytensor.tensor as tt

EXPECT = {"bias": "ok", "*": "zero/zeroed"}


def build():
    first = theano.shared(np.zeros((3, 4)), name="first")
    second = theano.shared(np.zeros(4), name="second")
    bias = theano.shared(np.array(0.0), name="bias")
    x = tt.dmatrix("x")
    hidden = tt.tanh(tt.dot(x, first))
    output = tt.dot(hidden, second) + bias  # culprit: *
    loss = tt.mean((output - 1.0) ** 2)
    return {"loss": loss, "params": [first, second, bias], "args": (), "feed": {x: np.ones((5, 3))}}
