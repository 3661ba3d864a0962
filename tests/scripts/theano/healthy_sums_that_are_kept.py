"""A velocity, the sum of dual averaging and that of Adagrad are never cleared."""

import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
gradient = pytensor.grad(loss, w)
velocity, total, squares = (pytensor.shared(np.full(3, start)) for start in (0.0, 0.0, 1.0))
for store, apply in (
    ({velocity: velocity - 0.05 * gradient}, {w: w + 0.05 * velocity}),
    ({total: total + gradient}, {w: 1 - 0.01 * total}),
    ({squares: squares + gradient * gradient, total: gradient}, {w: w - 0.1 * total / pt.sqrt(squares)}),
):
    first = pytensor.function([x], loss, updates=store, mode="FAST_COMPILE")
    second = pytensor.function([], updates=apply, mode="FAST_COMPILE")
    print([(float(first(data)), second()) for _ in range(15)][-1])
