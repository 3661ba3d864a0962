"""A bias whose zero gradient is a product's doing, not the loss's."""

# kind: zeroed
import numpy as np
import pytensor
import pytensor.tensor as pt

random = np.random.default_rng(0)
weight, bias = pytensor.shared(random.normal(size=(3, 1)), "weight"), pytensor.shared(np.zeros(1), "bias")
x, gain = pt.dmatrix("x"), pytensor.shared(0.0, "gain")
shift = gain * bias  # culprit
loss = ((x @ weight + shift) ** 2).mean()
train = pytensor.function([x], loss, updates=[(p, p - 0.1 * pt.grad(loss, p)) for p in (weight, bias)])
for _ in range(12):
    print(train(random.normal(size=(4, 3))))
