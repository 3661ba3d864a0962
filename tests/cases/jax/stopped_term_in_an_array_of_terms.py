"""The terms are collected in an array and summed, and one of them has been stopped for a log."""

import jax
import jax.numpy as jnp

EXPECT = {"*": "ok"}


def build():
    def loss(params, x):
        fit = jnp.mean((x * params["weight"] - 1.0) ** 2)
        sparsity = jax.lax.stop_gradient(jnp.abs(params["weight"]).mean())  # dead term
        return jnp.array([fit, sparsity]).sum()

    return {"loss": loss, "params": {"weight": jnp.array([0.3, 0.6])}, "args": (jnp.arange(2.0) + 1,)}
