"""The mean is NaN wherever the sampler may start. PyMC rebuilds the log as it makes the log-probability."""

# kind: nonfinite_loss
# needs: pymc 5.28
import numpy as np
import pymc as pm

with pm.Model():
    level = pm.Normal("level", 0, 1)
    mean = pm.math.log(level - 5)  # culprit
    pm.Normal("seen", mean, 1, observed=np.ones(4))
    pm.sample(5, tune=5, chains=1, cores=1, random_seed=0, progressbar=False)
