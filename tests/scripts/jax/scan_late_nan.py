"""The whole training is one lax.scan; iteration 300 turns every weight into NaN."""

# kind: backward
# step: 301

import jax
import jax.numpy as jnp
import optax

tx = optax.adam(1e-2)


def loss_fn(params, x, mask):
    error = (jnp.tanh(x @ params["w1"]) @ params["w2"] - x.sum(-1)) * mask
    return jnp.sqrt(jnp.sum(error**2))  # culprit


def train(key):
    k = jax.random.split(key, 3)
    params = {"w1": jax.random.normal(k[0], (4, 4)), "w2": jax.random.normal(k[1], (4,))}

    def step(carry, t):
        params, state = carry
        x = jax.random.normal(jax.random.fold_in(k[2], t), (8, 4))
        loss, grads = jax.value_and_grad(loss_fn)(params, x, t != 300)
        updates, state = tx.update(grads, state)
        return (optax.apply_updates(params, updates), state), loss

    return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(400))


(params, _), losses = jax.jit(train)(jax.random.key(0))
print(losses[..., -1], params["w2"].sum())
