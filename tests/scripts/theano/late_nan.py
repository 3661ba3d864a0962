"""The batch of step 38 is negative, and its log spoils the weights."""

# kind: forward
# step: 38
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
logs = pt.log(x @ w)  # culprit
loss = ((logs - 1) ** 2).mean()
step = pytensor.function([x], loss, updates={w: w - 0.01 * pytensor.grad(loss, w)}, mode="FAST_COMPILE")
print([float(step(-data if i == 37 else data)) for i in range(60)][-1])
