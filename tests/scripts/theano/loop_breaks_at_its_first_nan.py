"""The loop looks at the loss before it trains, and so no gradient call sees the NaN."""

# kind: nonfinite_loss
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
logs = pt.log(x @ w)  # culprit
loss = ((logs - 1) ** 2).mean()
evaluate = pytensor.function([x], loss, mode="FAST_COMPILE")
step = pytensor.function([x], updates={w: w - 0.01 * pytensor.grad(loss, w)}, mode="FAST_COMPILE")
for i in range(60):
    batch = -data if i == 23 else data
    if np.isnan(evaluate(batch)):
        break
    step(batch)
