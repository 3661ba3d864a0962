"""One function that checks, clips and logs gradients, and an embedding model in each framework that uses it.

python docs/examples/portable.py torch|jax|tensorflow|pytensor
"""

import sys

import numpy as np

import gradbridge

RATE, STEPS = 0.5, 30
TABLE = np.random.default_rng(0).normal(size=(1000, 4)).astype("float32")
ROWS = np.array([3, 3, 3, 7, 42])


def prepared(grads, step, limit=1.0):
    """The gradients to apply, or None if this step should be skipped."""
    if not gradbridge.all_finite(grads):
        print(f"step {step}: skipped")
        return None
    grads, norm = gradbridge.clip_by_global_norm(grads, limit)
    print(f"step {step}: norm {float(norm):.4f}")
    return grads


def with_torch():
    import torch

    table = torch.tensor(TABLE, requires_grad=True)
    optimizer = torch.optim.SGD([table], RATE)
    for step in range(STEPS):
        found = torch.nn.functional.embedding(torch.tensor(ROWS), table, sparse=True)
        if grads := prepared(torch.autograd.grad((found - 1).square().sum() / 5, [table]), step):
            (table.grad,) = grads  # It is still sparse.
            optimizer.step()


def with_jax():
    import jax

    params = {"table": jax.numpy.array(TABLE)}
    gradient = jax.jit(jax.grad(lambda params: ((params["table"][ROWS] - 1) ** 2).sum() / 5))
    for step in range(STEPS):
        if grads := prepared(gradient(params), step):
            params = jax.tree.map(lambda p, g: p - RATE * g, params, grads)


def with_tensorflow():
    import tensorflow as tf

    table, optimizer = tf.Variable(TABLE), tf.keras.optimizers.SGD(RATE)
    for step in range(STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((tf.gather(table, ROWS) - 1) ** 2) / 5
        if grads := prepared(tape.gradient(loss, [table]), step):  # They stay IndexedSlices.
            optimizer.apply_gradients(zip(grads, [table], strict=True))


def with_pytensor():
    import pytensor

    table = pytensor.shared(TABLE, name="table")
    gradient = pytensor.function([], pytensor.grad(((table[ROWS] - 1) ** 2).sum() / 5, [table]))
    for step in range(STEPS):
        if grads := prepared(gradient(), step):
            table.set_value(table.get_value() - RATE * grads[0])


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"]()
