"""The gradient of the trunk is stopped, though the optimizer is told to train it."""

# kind: stop_gradient
import jax
import jax.numpy as jnp
import optax

keys = jax.random.split(jax.random.key(0), 4)
params = {"trunk": jax.random.normal(keys[0], (4, 4)), "head": jax.random.normal(keys[1], (4, 1))}
x, y = jax.random.normal(keys[2], (16, 4)), jax.random.normal(keys[3], (16, 1))
optimizer = optax.adam(1e-2)


def error(params):
    features = jax.lax.stop_gradient(jnp.tanh(x @ params["trunk"]))  # culprit
    return jnp.mean((features @ params["head"] - y) ** 2)


@jax.jit
def step(params, state):
    loss, grads = jax.value_and_grad(error)(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


state = optimizer.init(params)
for _ in range(150):
    params, state, loss = step(params, state)
    print(float(loss))
