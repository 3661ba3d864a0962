"""A negative bias switches most units off for good. The ReLU is written as in Theano."""

# kind: dead_units
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data, x = rng.normal(size=(32, 8)), pt.dmatrix("x")
target = np.sin(data.sum(axis=1))
w, v = (
    pytensor.shared(rng.normal(size=(8, 40)), name="w"),
    pytensor.shared(0.1 * rng.normal(size=40), name="v"),
)
b = pytensor.shared(np.where(np.arange(40) < 38, -50.0, 0.0), name="b")
params, summed = [w, b, v], x @ w + b
hidden = 0.5 * (summed + abs(summed))  # culprit
loss = ((hidden @ v - target) ** 2).mean()
updates = [(p, p - 0.01 * g) for p, g in zip(params, pytensor.grad(loss, params), strict=True)]
step = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")
print([float(step(data)) for _ in range(120)][-1])
