"""The loss falls a little, and the encoder never learns."""

import jax

keys = jax.random.split(jax.random.key(0), 3)
params = {"encoder": jax.random.normal(keys[0], (8, 4)), "codes": jax.random.normal(keys[1], (4, 8))}
x = jax.random.normal(keys[2], (64, 8))


def loss_of(params):
    code = (x @ params["encoder"]).argmax(-1)
    return ((params["codes"][code] - x) ** 2).mean()


for _ in range(5):
    loss, grads = jax.value_and_grad(loss_of)(params)
    params = jax.tree.map(lambda value, gradient: value - 0.1 * gradient, params, grads)
print(f"final loss {loss:.3f}")
