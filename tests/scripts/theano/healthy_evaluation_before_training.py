"""The loss is evaluated many times before the training function exists."""

import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
updates = {w: w - 0.01 * pytensor.grad(loss, w)}
evaluate = pytensor.function([x], loss, mode="FAST_COMPILE")
print(np.mean([evaluate(data) for _ in range(150)]))
step = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")
print([float(step(data)) for _ in range(20)][-1])
