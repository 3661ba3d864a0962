"""The Op's gradient lacks a factor of 3."""

# kind: wrong_gradient
# options: --verify
import numpy as np
import pytensor
import pytensor.tensor as pt

data = np.random.default_rng(0).uniform(1, 2, (8, 3))
w, x = pytensor.shared(np.ones(3), name="w"), pt.dmatrix("x")


class Cube(pytensor.graph.Op):
    itypes, otypes = [pt.dvector], [pt.dvector]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] ** 3

    def grad(self, inputs, upstream):  # culprit
        return [upstream[0] * inputs[0] ** 2]  # culprit


loss = ((x @ Cube()(w) - 1) ** 2).mean()  # culprit
step = pytensor.function([x], loss, updates={w: w - 0.01 * pytensor.grad(loss, w)}, mode="FAST_COMPILE")
print([float(step(data)) for _ in range(20)][::19])
