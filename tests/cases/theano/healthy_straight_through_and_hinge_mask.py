"""A sign is passed straight through, and the hinge is written as a product with a comparison."""

import numpy as np

try:
    import theano
    import theano.tensor as tt
except ImportError:
    import pytensor as theano
    import pytensor.tensor as tt

EXPECT = {"*": "ok"}


def build():
    rng = np.random.RandomState(0)
    weight = theano.shared(rng.randn(3), name="weight")
    bias = theano.shared(np.array(0.0), name="bias")
    x, y = tt.dmatrix("x"), tt.dvector("y")
    binary = weight + theano.gradient.zero_grad(tt.switch(weight > 0, 1.0, -1.0) - weight)
    margin = 1 - y * (tt.dot(x, binary) + bias)
    loss = tt.mean(margin * (margin > 0)) + 0.01 * tt.sum(weight**2)
    feed = {x: rng.randn(7, 3), y: np.array([1.0, 1, 1, -1, 1, 1, 1])}
    return {"loss": loss, "params": [weight, bias], "args": (), "feed": feed}
