"""The hand-written rule has the wrong sign."""

# kind: wrong_gradient
# options: --verify
import jax
import jax.numpy as jnp
import optax

k = jax.random.split(jax.random.key(0), 4)
params = {"w1": jax.random.normal(k[0], (4, 4)), "w2": jax.random.normal(k[1], (4, 1))}
x, y = jax.random.normal(k[2], (16, 4)), jax.random.normal(k[3], (16, 1))
tx = optax.adam(1e-2)
act = jax.custom_vjp(lambda z: jnp.tanh(z))
act.defvjp(lambda z: (jnp.tanh(z), z), lambda z, g: (g * (jnp.tanh(z) ** 2 - 1),))  # culprit


def loss_fn(params, x, y):
    h = act(x @ params["w1"])  # culprit
    return jnp.mean((h @ params["w2"] - y) ** 2)


@jax.jit
def step(params, state, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
    updates, state = tx.update(grads, state, params)
    params = optax.apply_updates(params, updates)
    return params, state, loss


state, losses = tx.init(params), []
for _ in range(150):
    params, state, loss = step(params, state, x, y)
    losses.append(float(loss))
print(losses[0], losses[-1])
