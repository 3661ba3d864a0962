"""One call makes all the updates of an epoch, and the second epoch has a bad row."""

# kind: forward
import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")


def step(row):
    log = pt.log(row @ w)  # culprit
    return log, {w: w - 0.01 * pytensor.grad(log**2, w)}


logs, updates = pytensor.scan(step, sequences=x, mode="FAST_COMPILE")
epoch = pytensor.function([x], logs, updates=updates, mode="FAST_COMPILE")
epoch(data)
data[3] *= -1
print(epoch(data))
