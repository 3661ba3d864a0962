"""The likelihood's gradient has the wrong sign, so NUTS is pushed away from the data."""

# kind: wrong_gradient
# options: --verify
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Op

data = np.random.default_rng(0).normal(1.8, 1, 20)


class Slope(Op):
    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array((inputs[0] - data).sum())


class Likelihood(Op):
    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array(-0.5 * ((data - inputs[0]) ** 2).sum())

    def grad(self, inputs, upstream):  # culprit
        return [upstream[0] * Slope()(*inputs)]  # culprit


with pm.Model():
    pm.Potential("seen", Likelihood()(pm.Normal("mean", 0, 3)))
    pm.sample(
        4, tune=4, chains=1, cores=1, random_seed=1, progressbar=False, compute_convergence_checks=False
    )
