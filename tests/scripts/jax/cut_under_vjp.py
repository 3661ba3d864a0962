"""The gradient comes from jax.vjp, and sign cuts the trunk off."""

# kind: non_differentiable
import jax
import jax.numpy as jnp
import optax

keys = jax.random.split(jax.random.key(0), 4)
params = {"trunk": jax.random.normal(keys[0], (4, 4)), "head": jax.random.normal(keys[1], (4, 1))}
x, y = jax.random.normal(keys[2], (16, 4)), jax.random.normal(keys[3], (16, 1))
optimizer = optax.adam(1e-2)


def error(params):
    features = jnp.sign(x @ params["trunk"])  # culprit
    return jnp.mean((features @ params["head"] - y) ** 2)


@jax.jit
def step(params, state):
    loss, pull_back = jax.vjp(error, params)
    (grads,) = pull_back(1.0)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


state = optimizer.init(params)
for _ in range(150):
    params, state, loss = step(params, state)
    print(float(loss))
