"""The training function is compiled, but this run only scores a test set."""

import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
train = pytensor.function([x], loss, updates={w: w - 0.01 * pytensor.grad(loss, w)}, mode="FAST_COMPILE")
evaluate = pytensor.function([x], loss, mode="FAST_COMPILE")
for _ in range(2):
    print(np.mean([evaluate(data + batch) for batch in range(40)]))
