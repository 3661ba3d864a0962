"""Newton's method runs in a while_loop, but custom_root differentiates the solution implicitly."""

import jax
import jax.numpy as jnp

EXPECT = {"area": "ok"}


def newton(residual, guess):
    def improve(x):
        return x - residual(x) / jax.grad(residual)(x)

    return jax.lax.while_loop(lambda x: jnp.abs(residual(x)) > 1e-5, improve, guess)


def build():
    def loss(params):
        side = jax.lax.custom_root(lambda x: x * x - params["area"], 1.0, newton, lambda g, y: y / g(1.0))
        return (side - 3.0) ** 2

    return {"loss": loss, "params": {"area": jnp.array(2.0)}, "args": ()}
