"""The loop replaces the list of updates instead of adding to it."""

# kind: not_in_optimizer
import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
b = pytensor.shared(0.5, name="b")
loss = ((x @ w + b - 1) ** 2).mean()
for param, gradient in zip([w, b], pytensor.grad(loss, [w, b]), strict=True):
    updates = [(param, param - 0.01 * gradient)]
train = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")  # culprit
print([float(train(data)) for _ in range(20)][-1])
