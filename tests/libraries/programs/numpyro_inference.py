"""A regression in NumPyro with a Uniform prior, fitted by variational inference or sampled by NUTS."""

# kind: non_differentiable
# variants: svi nuts
# names: slope* noise* shift*
import sys

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta

x = jnp.linspace(-1.0, 1.0, 16)
y = 2 * x + 0.3 * jax.random.normal(jax.random.key(0), (16,))


def model():
    slope = numpyro.sample("slope", distributions.Normal(0.0, 3.0))
    noise = numpyro.sample("noise", distributions.Uniform(0.1, 2.0))
    # Its prior gives it no gradient, so a cut leaves it none.
    shift = numpyro.sample("shift", distributions.ImproperUniform(distributions.constraints.real, (), ()))
    if "cut" in sys.argv:
        shift = jnp.round(shift)  # culprit
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", distributions.Normal(slope * x + shift, noise), obs=y)


if sys.argv[1] == "svi":
    guide = AutoDelta(model, init_loc_fn=numpyro.infer.init_to_uniform)
    inference = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    print(inference.run(jax.random.key(1), 30, progress_bar=False).losses.tolist())
else:
    sampler = MCMC(NUTS(model, max_tree_depth=4), num_warmup=20, num_samples=10, progress_bar=False)
    sampler.run(jax.random.key(1))
    print(sampler.get_samples()["slope"].tolist())
