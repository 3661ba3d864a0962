"""One function adds to the sum and applies it, and nothing resets it."""

# kind: stale_gradient
import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
total = pytensor.shared(np.zeros(3))
new_total = total + pytensor.grad(loss, w)
updates = {total: new_total, w: w - 0.001 * new_total}  # culprit
train = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")
print([float(train(data)) for _ in range(20)][-1])
