"""Adam with a rate that starts and ends at 0, an average of the weights, and a metric that is NaN."""

import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
g, count = pytensor.grad(loss, w), pytensor.shared(0.0)
mean, square, average = (pytensor.shared(np.zeros(3)) for _ in range(3))
rate = 0.01 * pt.clip(pt.minimum(count / 30, 4 - count / 30), 0, 1)
new_mean, new_square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g**2
new_w = w - rate * new_mean / (pt.sqrt(new_square) + 1e-8)
updates = {
    w: new_w,
    mean: new_mean,
    square: new_square,
    count: count + 1,
    average: 0.9 * average + 0.1 * new_w,
}
precision = (x @ w > 99).sum() / (x @ w > 98).sum()
step = pytensor.function([x], [loss, precision], updates=updates, mode="FAST_COMPILE")
with np.errstate(invalid="ignore"):
    print([step(data) for _ in range(150)][-1])
