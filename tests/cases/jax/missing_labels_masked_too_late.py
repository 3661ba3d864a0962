"""nanmean keeps the loss finite, but the NaN label has already entered the square."""

import jax.numpy as jnp

EXPECT = {"weight": "nonfinite/forward"}


def build():
    def loss(params, x, y):
        error = x * params["weight"] - y  # culprit: weight
        return jnp.nanmean(error**2)

    args = (jnp.arange(3.0), jnp.array([1.0, jnp.nan, 2.0]))
    return {"loss": loss, "params": {"weight": jnp.array(0.3)}, "args": args}
