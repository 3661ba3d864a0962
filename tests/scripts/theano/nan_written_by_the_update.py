"""Adagrad without an epsilon divides 0 by 0 for a feature that the batch lacks."""

# kind: forward
# step: 1
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
data[:, 2] = 0
g, squares = pytensor.grad(loss, w), pytensor.shared(np.zeros(3))
updates = {squares: squares + g**2, w: w - 0.01 * g / pt.sqrt(squares + g**2)}  # culprit
step = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")
print([float(step(data)) for _ in range(30)][-1])
