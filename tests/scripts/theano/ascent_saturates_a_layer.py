"""The sign of the update is wrong. The tanh that saturates is no second fault."""

# kind: exploding
import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
b = pytensor.shared(0.5, name="b")
loss = ((pt.tanh(x @ w / 4) + b) ** 2).mean()
updates = {p: p + 0.3 * pytensor.grad(loss, p) for p in (w, b)}  # culprit
train = pytensor.function([x], loss, updates=updates, mode="FAST_COMPILE")
print([float(train(data)) for _ in range(80)][-1])
