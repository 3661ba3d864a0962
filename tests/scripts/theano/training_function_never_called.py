"""The loop calls the function that only evaluates."""

# kind: not_updated
import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
updates = {w: w - 0.01 * pytensor.grad(loss, w)}
train = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")  # culprit
evaluate = pytensor.function([x], loss, mode="FAST_COMPILE")
print([float(evaluate(data)) for _ in range(120)][::119])
