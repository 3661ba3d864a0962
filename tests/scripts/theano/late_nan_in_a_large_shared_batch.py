"""The batch is a shared variable that is too large to save, and is spoiled in step 15."""

# kind: forward
# step: 15
import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (200_000, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pytensor.shared(data, name="x")
roots = pt.sqrt(x @ w)  # culprit
loss = ((roots - 1) ** 2).mean()
step = pytensor.function([], loss, updates={w: w - 0.01 * pytensor.grad(loss, w)}, mode="FAST_COMPILE")
for i in range(17):
    x.set_value(-data if i == 14 else data)
    step()
