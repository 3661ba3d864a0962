"""As in the Theano tutorials, the last layer starts at zero. It learns, and then so does the one before."""

import numpy as np

try:
    import theano
    import theano.tensor as tt
except ImportError:
    import pytensor as theano
    import pytensor.tensor as tt

EXPECT = {"first": "zero/zeroed", "second": "ok"}


def build():
    rng = np.random.RandomState(0)
    first = theano.shared(rng.randn(3, 4), name="first")
    second = theano.shared(np.zeros((4, 2)), name="second")
    x, label = tt.dmatrix("x"), tt.lvector("label")
    scores = tt.exp(tt.dot(tt.tanh(tt.dot(x, first)), second))
    chances = scores / scores.sum(axis=1, keepdims=True)
    loss = -tt.mean(tt.log(chances)[tt.arange(label.shape[0]), label])
    feed = {x: rng.randn(5, 3), label: np.array([0, 1, 1, 0, 1])}
    return {"loss": loss, "params": [first, second], "args": (), "feed": feed}
