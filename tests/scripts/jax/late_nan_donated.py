"""An all-padding batch in step 301 makes the masked mean 0/0; buffers are donated."""

# kind: forward
# step: 301

import jax
import jax.numpy as jnp
import optax

k = jax.random.split(jax.random.key(0), 4)
params = {"w1": jax.random.normal(k[0], (4, 4)), "w2": jax.random.normal(k[1], (4, 1))}
x, y = jax.random.normal(k[2], (16, 4)), jax.random.normal(k[3], (16, 1))
tx = optax.adam(1e-2)


def loss_fn(params, x, y):
    h = jnp.tanh(x @ params["w1"])
    return jnp.sum(abs(y) * (h @ params["w2"] - y) ** 2) / jnp.sum(abs(y))  # culprit


@jax.jit(donate_argnums=(0, 1))
def step(params, state, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
    updates, state = tx.update(grads, state, params)
    params = optax.apply_updates(params, updates)
    return params, state, loss


state, losses = tx.init(params), []
for i in range(400):
    params, state, loss = step(params, state, x, y * (i != 300))
    losses.append(float(loss))
print(losses[0], losses[-1])
