"""A power is taken through the logarithm. At a count of zero the value is right and the gradient is not."""

import numpy as np

try:
    import theano
    import theano.tensor as tt
except ImportError:
    import pytensor as theano
    import pytensor.tensor as tt

EXPECT = {"exponent": "nonfinite/forward", "scale": "ok"}


def build():
    exponent = theano.shared(np.array(1.5), name="exponent")
    scale = theano.shared(np.array(0.5), name="scale")
    counts = tt.dvector("counts")
    logs = tt.log(counts)  # culprit: exponent
    loss = tt.sum(tt.exp(exponent * logs)) + scale**2
    return {"loss": loss, "params": [exponent, scale], "args": (), "feed": {counts: np.array([2.0, 0.0, 1.0])}}
