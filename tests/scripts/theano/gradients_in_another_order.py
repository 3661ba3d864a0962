"""The gradients are asked for in one order and zipped in another, under a common clip."""

# kind: wrong_update
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
v = pytensor.shared(np.full(3, 0.5), name="v")
loss = ((x @ w + pt.tanh(x**2 @ v / 9) - 1) ** 2).mean()
grads = pytensor.grad(loss, [w, v])
scale = 1 / pt.maximum(1, pt.sqrt(sum((g**2).sum() for g in grads)))
updates = [(p, p - 0.01 * (scale * g)) for p, g in zip([v, w], grads, strict=True)]  # culprit
step = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")
print([float(step(data)) for _ in range(30)][-1])
