"""An exponential gate with dropout overflows after a few time steps."""

import jax
import jax.numpy as jnp

EXPECT = {"gain": "nonfinite/forward"}


def build():
    def loss(params, keys):
        def step(state, key):
            state = jnp.exp(params["gain"] * state)  # culprit: gain
            return state, state * jax.random.bernoulli(key, 0.9)

        return jnp.mean(jax.lax.scan(step, 1.0, keys)[1])

    return {"loss": loss, "params": {"gain": jnp.array(1.0)}, "args": (jax.random.split(jax.random.key(0), 6),)}
