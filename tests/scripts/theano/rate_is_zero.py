"""Integer division makes the learning rate 0."""

# kind: not_updated
import numpy as np
import pytensor
import pytensor.tensor as pt

rng = np.random.default_rng(0)
data = rng.uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
loss = ((x @ w - 1) ** 2).mean()
g, velocity, rate = pytensor.grad(loss, w), pytensor.shared(np.zeros(3)), pt.dscalar("rate")
moved = 0.9 * velocity - rate * g
updates = {velocity: moved, w: w + moved}  # culprit
step = pytensor.function([x, rate], loss, updates=updates, mode="FAST_COMPILE")
print([float(step(data, 1 // 100)) for _ in range(120)][-1])
