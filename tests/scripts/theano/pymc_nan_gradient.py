"""The masked sqrt gives `day` a NaN gradient, so every draw diverges."""

# kind: backward
# step: 1
import numpy as np
import pymc as pm

t = np.arange(20.0)
y = np.sqrt(np.maximum(t - 12, 0)) + np.random.default_rng(0).normal(0, 0.3, 20)
with pm.Model():
    day, slope = pm.Uniform("day", 0, 20), pm.Normal("slope", 0, 5)
    mean = slope * pm.math.sqrt((t - day) * (t > day))  # culprit
    pm.Normal("y", mean, 0.3, observed=y)
    trace = pm.sample(
        10, tune=10, chains=1, cores=1, random_seed=0, progressbar=False, compute_convergence_checks=False
    )
print("diverging:", float(trace.sample_stats["diverging"].mean()))
