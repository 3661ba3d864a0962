"""The step raises over its NaN, and so never returns it."""

# kind: nonfinite_loss
# step: 34
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.raise_op import Assert

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")
logs = pt.log(x @ w)  # culprit
loss = ((Assert("not a number")(logs, ~pt.isnan(logs).any()) - 1) ** 2).mean()
train = pytensor.function([x], loss, updates={w: w - 0.01 * pytensor.grad(loss, w)}, mode="FAST_COMPILE")
print([float(train(-data if i == 33 else data)) for i in range(60)][-1])
