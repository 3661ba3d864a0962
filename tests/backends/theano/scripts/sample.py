"""Samples a small model with PyMC or pymc3. Arguments: the module, and perhaps "black_box"."""

import importlib
import sys

import numpy as np

pm = importlib.import_module(sys.argv[1])
name = "theano" if sys.argv[1] == "pymc3" else "pytensor"
tt, ops = importlib.import_module(f"{name}.tensor"), importlib.import_module(f"{name}.compile.ops")
times = np.arange(5.0)


@ops.as_op(itypes=[tt.dscalar], otypes=[tt.dvector])
def simulate(slope):
    return slope * times


with pm.Model():
    slope = pm.Normal("slope", 0, 1)
    noise = pm.HalfNormal("noise", 1)
    curve = simulate(slope) if "black_box" in sys.argv else slope * times  # culprit
    pm.Normal("seen", curve, noise, observed=[0.1, 0.4, 1.1, 1.4, 2.1])
    options = {"progressbar": False, "compute_convergence_checks": False, "return_inferencedata": False}
    trace = pm.sample(4, tune=4, chains=1, cores=1, random_seed=1, **options)
print(trace["slope"].tolist())
