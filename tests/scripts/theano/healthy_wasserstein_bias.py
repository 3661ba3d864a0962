"""The last bias of a Wasserstein critic cancels out of its loss."""

import numpy as np
import pytensor
import pytensor.tensor as pt

random = np.random.default_rng(0)
weight, bias = pytensor.shared(random.normal(size=(3, 1)), "weight"), pytensor.shared(np.zeros(1), "bias")
real, fake = pt.dmatrices("real", "fake")
loss = (fake @ weight + bias).mean() - (real @ weight + bias).mean()
updates = [(p, p - 0.1 * pt.grad(loss, p)) for p in (weight, bias)]
train = pytensor.function([real, fake], loss, updates=updates)
for _ in range(12):
    print(train(random.normal(1, size=(4, 3)), random.normal(size=(4, 3))))
