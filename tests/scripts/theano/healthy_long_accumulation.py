"""One function sums the gradients of 40 batches, and another applies and clears them."""

import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
total = pytensor.shared(np.zeros(3))
add = pytensor.function([x], loss, updates={total: total + pytensor.grad(loss, w)}, mode="FAST_COMPILE")
apply = pytensor.function([], updates={w: w - 0.01 * total / 40, total: 0 * total}, mode="FAST_COMPILE")
for _ in range(4):
    print([float(add(data)) for _ in range(40)][-1])
    apply()
