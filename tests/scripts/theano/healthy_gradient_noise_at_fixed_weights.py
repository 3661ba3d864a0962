"""The gradients are only measured, at weights that are put back each time."""

import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
measure, start = pytensor.function([x], pytensor.grad(loss, w), mode="FAST_COMPILE"), np.full(3, 2.0)
samples = []
for _ in range(150):
    w.set_value(start)
    samples.append(measure(rng.uniform(1, 2, (8, 3))))
print(np.std(samples, axis=0))
