"""A classifier in Haiku, with batch statistics and dropout."""

# kind: non_differentiable
# names: encoder.w norm.scale head/*linear_0.w
import sys

import haiku as hk
import jax
import jax.numpy as jnp
import optax

x, labels = jax.random.normal(jax.random.key(0), (16, 4)), jnp.arange(16) % 3


@hk.transform_with_state
def network(x):
    hidden = hk.Linear(8, with_bias=False, name="encoder")(x)
    if "cut" in sys.argv:
        hidden = jnp.sign(hidden)  # culprit
    hidden = jax.nn.relu(hk.BatchNorm(True, True, 0.9, name="norm")(hidden, is_training=True))
    return hk.nets.MLP([8, 3], name="head")(hk.dropout(hk.next_rng_key(), 0.1, hidden))


def error(params, statistics, key):
    logits, statistics = network.apply(params, statistics, key, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), statistics


@jax.jit
def step(params, statistics, state, key):
    (loss, statistics), grads = jax.value_and_grad(error, has_aux=True)(params, statistics, key)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), statistics, state, loss


params, statistics = network.init(jax.random.key(1), x)
optimizer = optax.adam(0.01)
state = optimizer.init(params)
for key in jax.random.split(jax.random.key(2), 15):
    params, statistics, state, loss = step(params, statistics, state, key)
    print(float(loss))
