"""A ReLU network has no curvature, so the equation's term teaches it nothing."""

# kind: dead_term
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data, x = np.linspace(0, 1, 16), pt.dvector("x")
params = w, b, v = [pytensor.shared(rng.normal(size=8), name=name) for name in "wbv"]
u = pt.maximum(x[:, None] * w + b, 0) @ v  # culprit
slope = pytensor.grad(u.sum(), x)
curvature = pytensor.grad(slope.sum(), x)  # culprit
residual = ((curvature + pt.sin(x)) ** 2).mean()  # culprit
loss = residual + u[0] ** 2 + u[-1] ** 2  # culprit
updates = [(p, p - 0.01 * g) for p, g in zip(params, pytensor.grad(loss, params), strict=True)]
step = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")
print([float(step(data)) for _ in range(120)][-1])
