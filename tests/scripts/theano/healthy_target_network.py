"""A target network is among the variables given to grad, and follows the online one."""

import numpy as np
import pytensor
import pytensor.tensor as pt

random = np.random.default_rng(0)
online, target = (pytensor.shared(np.ones(3), name) for name in ("online", "target"))
follow = pytensor.function([], updates={target: 0.9 * target + 0.1 * online})
state, following = pt.dmatrices("state", "following")
wanted = 1 + 0.9 * pytensor.gradient.zero_grad(following @ target)
loss = ((state @ online - wanted) ** 2).mean()
gradients = pt.grad(loss, [online, target])
train = pytensor.function([state, following], loss, updates={online: online - 0.1 * gradients[0]})
for _ in range(12):
    print(train(*random.normal(size=(2, 4, 3))))
    follow()
