"""The sampler starts at a mode, and often leaves the support, where the loss is NaN or infinite."""

import pymc as pm

with pm.Model():
    centre, variance = pm.Normal("centre", 0, 1), pm.Normal("variance", 0.3, 1)
    pm.Normal("y", centre, pm.math.sqrt(variance), observed=[-0.3, 0.3])
    trace = pm.sample(
        15,
        tune=15,
        init="adapt_diag",
        chains=1,
        cores=1,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
    )
print(float(trace.sample_stats["diverging"].mean()), trace.posterior["centre"].values)
