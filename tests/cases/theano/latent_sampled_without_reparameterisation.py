"""An autoencoder draws its code directly. The KL term gives the encoder another path, but grad still raises."""

import numpy as np

try:
    import theano
    import theano.tensor as tt
except ImportError:
    import pytensor as theano
    import pytensor.tensor as tt

EXPECT = {"encoder": "blocked/non_differentiable", "decoder": "ok"}


def build():
    rng = np.random.RandomState(0)
    encoder = theano.shared(rng.randn(3, 2), name="encoder")
    decoder = theano.shared(rng.randn(2, 3), name="decoder")
    noise = tt.random.utils.RandomStream(0)
    x = tt.dmatrix("x")
    mean = tt.dot(x, encoder)
    code = noise.normal(mean, 1.0)  # culprit: encoder
    loss = tt.mean((tt.dot(code, decoder) - x) ** 2) + 0.5 * tt.mean(mean**2)
    return {"loss": loss, "params": [encoder, decoder], "args": (), "feed": {x: rng.randn(5, 3)}}
