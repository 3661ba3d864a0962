"""The gradient is NaN from the start, and the update hides that by skipping it."""

# step: 1
# kind: backward
import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
distance = pt.sqrt(((w - 1) ** 2).sum())  # culprit
loss = ((x @ w - 1) ** 2).mean() + distance
gradient = pytensor.grad(loss, w)
new = pt.switch(pt.isnan(gradient).any(), w, w - 0.01 * gradient)
train = pytensor.function([x], loss, updates={w: new}, mode="FAST_COMPILE")
print([float(train(data)) for _ in range(20)][-1])
