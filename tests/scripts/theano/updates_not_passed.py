"""The updates are built and never given to the function."""

# kind: not_updated
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
updates = {w: w - 0.01 * pytensor.grad(loss, w)}  # culprit
step = pytensor.function([x], loss, mode="FAST_COMPILE")
print([float(step(data)) for _ in range(120)][::119])
