"""A jitted linen classifier with dropout, Optax and donated state."""

import sys
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax import value_and_grad

FAULTY = "--faulty" in sys.argv


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(8, name="encoder")(x)))
        if FAULTY:
            x = jax.lax.stop_gradient(x)  # culprit
        return nn.Dense(3, name="head")(x)


@partial(jax.jit, donate_argnums=0)
def train_step(state, x, y):
    def loss_fn(params):
        print("tracing the loss")
        logits = state.apply_fn({"params": params}, x, rngs=jax.random.fold_in(jax.random.key(1), state.step))
        jax.debug.print("largest logit {}", logits.max(), ordered=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    loss, grads = value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


rng = np.random.default_rng(0)
model = Classifier()
params = jax.jit(model.init)(jax.random.key(0), np.ones((1, 4), np.float32))["params"]
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.01))
for _ in range(30):
    state, loss = train_step(state, rng.normal(size=(16, 4)).astype(np.float32), rng.integers(3, size=16))
    jax.effects_barrier()
    print(float(loss).hex())
print([np.asarray(leaf).tobytes().hex() for leaf in jax.tree.leaves(state.params)])
