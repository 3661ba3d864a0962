"""A fixed network among the parameters only passes the gradient on, and no optimizer holds it."""

import jax
import jax.numpy as jnp
import optax

keys = jax.random.split(jax.random.key(0), 3)
params = {"model": {"w": jax.random.normal(keys[0], (4, 2))}, "features": jax.random.normal(keys[1], (2, 6))}
x = jax.random.normal(keys[2], (16, 4))
optimizer = optax.adam(1e-2)


def error(params):
    features = jax.lax.stop_gradient(params["features"])
    return jnp.mean((jnp.tanh(x @ params["model"]["w"] @ features) - jnp.tanh(x[:, :2] @ features)) ** 2)


@jax.jit
def step(params, state):
    loss, grads = jax.value_and_grad(error)(params)
    updates, state = optimizer.update(grads["model"], state)
    return {**params, "model": optax.apply_updates(params["model"], updates)}, state, loss


state = optimizer.init(params["model"])
for _ in range(20):
    params, state, loss = step(params, state)
    print(float(loss))
