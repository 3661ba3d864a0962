"""After training, the gradient for a shared image is only looked at."""

import numpy as np
import pytensor
import pytensor.tensor as pt

weight, image = pytensor.shared(np.ones(3), "weight"), pytensor.shared(np.arange(3.0), "image")
loss = pt.tanh(image @ weight / 9) ** 2
train = pytensor.function([], loss, updates={weight: weight - 0.1 * pt.grad(loss, weight)})
for _ in range(12):
    train()
print(pt.grad(pt.tanh(image @ weight), image).eval().tolist())
