"""From step 41 on, a schedule pushes all values beyond the clip."""

# kind: zeroed
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
b, shift = pytensor.shared(0.0, name="b"), pt.dscalar("shift")
hidden = pt.clip(x @ w + shift, -10, 10)  # culprit
loss = ((hidden + b - rng.normal(size=8)) ** 2).mean()
updates = {p: p - 0.001 * pytensor.grad(loss, p) for p in (w, b)}
step = pytensor.function([x, shift], loss, updates=updates, mode="FAST_COMPILE")
print([float(step(data, 100.0 * (i >= 40))) for i in range(300)][-1])
