"""The loop guards against retracing with jax.no_tracing."""

import jax
import jax.numpy as jnp

x = jnp.linspace(-1.0, 1.0, 8).reshape(2, 4)


@jax.jit
def step(params):
    grads = jax.grad(lambda p: jnp.mean(jnp.tanh(x @ p["w"]) ** 2))(params)
    return jax.tree.map(lambda value, slope: value - 0.1 * slope, params, grads)


params = step({"w": jnp.ones(4)})
with jax.no_tracing():
    for _ in range(20):
        params = step(params)
print(params["w"])
