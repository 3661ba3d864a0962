"""`.at[].set` returns a new array, and the loss goes on with the old one."""

import jax.numpy as jnp

EXPECT = {"boundary": "unused/discarded", "field": "ok"}


def build():
    def loss(params):
        field = params["field"]
        field.at[0].set(params["boundary"])  # culprit: boundary
        return jnp.sum(jnp.diff(field) ** 2)

    return {"loss": loss, "params": {"boundary": jnp.array(1.0), "field": jnp.arange(4.0)}, "args": ()}
