"""Twenty sigmoids leave the first layers too little gradient to move."""

# kind: vanishing
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data, x = rng.normal(size=(32, 8)).astype(np.float32), pt.fmatrix("x")
target = np.sin(data.sum(axis=1))
params = [pytensor.shared(np.float32(0.3 * rng.normal(size=(8, 8))), name=f"layer{n}") for n in range(20)]
hidden = x
for weight in params:
    hidden = pt.sigmoid(hidden @ weight)  # culprit
loss = ((hidden[:, 0] - target) ** 2).mean()
updates = [(p, p - np.float32(0.01) * g) for p, g in zip(params, pytensor.grad(loss, params), strict=True)]
step = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")
print([float(step(data)) for _ in range(120)][-1])
