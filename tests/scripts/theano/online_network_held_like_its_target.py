"""The gradient is stopped for the network that an update is meant to train."""

# kind: stop_gradient
import numpy as np
import pytensor
import pytensor.tensor as pt

random = np.random.default_rng(0)
online, target = (pytensor.shared(np.ones(3), name) for name in ("online", "target"))
state, following = pt.dmatrices("state", "following")
predicted = pytensor.gradient.zero_grad(state @ online)  # culprit
loss = ((predicted - 1 - 0.9 * following @ target) ** 2).mean()
gradients = pt.grad(loss, [online, target])
updates = {online: online - 0.1 * gradients[0], target: 0.9 * target + 0.1 * online}
train = pytensor.function([state, following], loss, updates=updates)
for _ in range(12):
    print(train(*random.normal(size=(2, 4, 3))))
