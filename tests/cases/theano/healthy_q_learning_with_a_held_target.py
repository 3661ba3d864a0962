"""The target of a temporal difference is held with disconnected_grad, and the action is an argmax."""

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
    hidden = theano.shared(rng.randn(3, 4), name="hidden")
    head = theano.shared(rng.randn(4, 2), name="head")
    state, following = tt.dmatrix("state"), tt.dmatrix("following")

    def values(x):
        return tt.dot(tt.tanh(tt.dot(x, hidden)), head)

    chosen = values(state)[tt.arange(state.shape[0]), values(state).argmax(axis=1)]
    target = theano.gradient.disconnected_grad(1.0 + 0.9 * values(following).max(axis=1))
    error = abs(chosen - target)
    loss = tt.mean(tt.switch(error < 1, 0.5 * error**2, error - 0.5))
    feed = {state: rng.randn(6, 3), following: rng.randn(6, 3)}
    return {"loss": loss, "params": [hidden, head], "args": (), "feed": feed}
