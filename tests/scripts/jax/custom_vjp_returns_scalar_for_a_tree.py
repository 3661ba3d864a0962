"""jax.grad raises, since the rule gives 0.0 for an array argument."""

# kind: backward_failed
import jax
import jax.numpy as jnp


@jax.custom_vjp  # culprit
def misfit(data, weights):  # culprit
    return jnp.mean((data @ weights - 1.0) ** 2)


def forward(data, weights):
    return misfit(data, weights), 2 * data.T @ (data @ weights - 1.0) / len(data)


def backward(slope, upstream):  # culprit
    return 0.0, upstream * slope  # culprit


misfit.defvjp(forward, backward)


def loss_fn(weights, data):
    return misfit(data, weights)  # culprit


data = jax.random.normal(jax.random.key(0), (8, 3))
weights = jnp.zeros(3)
for _ in range(8):
    loss, grad = jax.value_and_grad(loss_fn)(weights, data)
    weights = weights - 0.1 * grad
print("loss", loss)
