"""The loss falls a little, and the encoder never learns. Runs on Theano-PyMC and on PyTensor."""

import numpy as np

try:
    import theano
except ImportError:
    import pytensor as theano
    import pytensor.tensor

rng = np.random.RandomState(0)
encoder = theano.shared(rng.randn(8, 4), name="encoder")
codes = theano.shared(rng.randn(4, 8), name="codes")
x = theano.shared(rng.randn(64, 8), name="x")

code = x.dot(encoder).argmax(-1)
loss = ((codes[code] - x) ** 2).mean()
grads = theano.grad(loss, [encoder, codes], disconnected_inputs="ignore")
updates = [(value, value - 0.1 * gradient) for value, gradient in zip([encoder, codes], grads, strict=True)]
step = theano.function([], loss, updates=updates, mode="FAST_COMPILE")

for _ in range(5):
    value = step()
print(f"final loss {value:.3f}")
