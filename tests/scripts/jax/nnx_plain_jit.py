"""jax.jit where nnx.jit is needed: the update goes to a copy and the weights never move."""

# kind: not_updated

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Net(nnx.Module):
    def __init__(self, rngs):
        self.l1, self.bn, self.drop, self.l2 = (
            nnx.Linear(4, 8, rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(8, 3, rngs=rngs),
        )

    def __call__(self, x):
        return self.l2(nnx.relu(self.drop(self.bn(self.l1(x)))))


model = Net(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)


@jax.jit  # culprit
def step(model, optimizer, x, y):  # culprit
    loss, grads = nnx.value_and_grad(
        lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean()
    )(model)
    optimizer.update(model, grads)  # culprit
    return loss


x, y = jax.random.normal(jax.random.key(0), (16, 4)), jnp.arange(16) % 3
before = model.l2.kernel[...]
print(
    [float(step(model, optimizer, x, y)) for _ in range(120)][::119],
    jnp.abs(model.l2.kernel[...] - before).max(),
)
