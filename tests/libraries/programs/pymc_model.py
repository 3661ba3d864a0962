"""A hierarchical regression in PyMC: sampled or optimised."""

# kind sample: dead_term
# kind optimise: non_differentiable
# variants: sample optimise
# names: slope* noise* offset
import sys

import numpy as np
import pymc as pm

random = np.random.default_rng(0)
x, group = random.normal(size=20), np.arange(20) % 2
y = 2 * x + group + random.normal(size=20)

with pm.Model():
    slope = pm.Uniform("slope", -5, 5)
    noise = pm.HalfNormal("noise")
    offset = pm.Normal("offset", shape=2)
    mean = slope * x
    if "cut" in sys.argv:
        mean = pm.math.floor(mean)  # culprit
    pm.Normal("y", mean + offset[group], noise, observed=y)
    if sys.argv[1] == "sample":
        options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
        trace = pm.sample(10, tune=10, max_treedepth=3, random_seed=0, **options)
        print(trace.posterior["slope"].values.tolist())
    else:
        print(pm.find_MAP(progressbar=False, seed=0)["slope"].item())
