"""Variational inference in Pyro, whose parameters live in a global store and each get an optimizer."""

# kind: left_framework
# names: *slope_mean* *slope_spread* weight
import sys

import pyro
import torch
from pyro import distributions
from pyro.infer import SVI, Trace_ELBO

pyro.set_rng_seed(0)
x = torch.randn(16)
y = 2 * x + 0.3 * torch.randn(16)
encoder = torch.nn.Linear(1, 1)


def model():
    slope = pyro.sample("slope", distributions.Normal(0.0, 3.0))
    with pyro.plate("rows", len(x)):
        offset = pyro.sample("offset", distributions.Normal(0.0, 0.3))
        pyro.sample("y", distributions.Normal(slope * x + offset, 0.3), obs=y)


def guide():
    pyro.module("encoder", encoder)
    mean = pyro.param("slope_mean", torch.tensor(0.0))
    spread = pyro.param("slope_spread", torch.tensor(1.0), constraint=distributions.constraints.positive)
    if "cut" in sys.argv:
        spread = spread.item()  # culprit
    pyro.sample("slope", distributions.Normal(mean, spread))
    with pyro.plate("rows", len(x)):
        pyro.sample("offset", distributions.Normal(encoder(y[:, None])[:, 0], 0.1))


inference = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
for _ in range(15):
    print(inference.step())
