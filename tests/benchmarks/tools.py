"""The gradient tools on an embedding's sparse gradient, each against the fastest correct native code."""

import sys

import numpy as np

import gradbridge
from tests.benchmarks.measuring import time_ratio

ROWS, LOOKUPS, WIDTH, LIMIT = 1_000_000, 32_768, 128, 1.0


def torch_ways(rows, values):
    import torch

    grad = torch.sparse_coo_tensor(rows[None], values, (ROWS, WIDTH), check_invariants=False)

    def norm(summed):
        return torch.linalg.vector_norm(summed.values())

    def clip():
        summed = grad.coalesce()
        return summed * (LIMIT / norm(summed)).clamp(max=1)

    return grad, grad.coalesce, lambda: norm(grad.coalesce()), clip, lambda: grad._values().norm().isfinite()


def jax_ways(rows, values):
    import jax
    import jax.numpy as jnp
    from jax.experimental.sparse import BCOO

    grad = BCOO((jnp.array(values), jnp.array(rows[:, None])), shape=(ROWS, WIDTH))

    def coalesce(grad):
        return grad.sum_duplicates(nse=grad.nse, remove_zeros=False)

    def clip(grad):
        summed = coalesce(grad)
        return summed * jnp.minimum(1, LIMIT / jnp.linalg.norm(summed.data))

    ways = coalesce, lambda g: jnp.linalg.norm(coalesce(g).data), clip, lambda g: jnp.isfinite(g.data).all()
    return grad, *(lambda way=way: way(grad) for way in map(jax.jit, ways))


def tensorflow_ways(rows, values):
    import tensorflow as tf

    grad = tf.IndexedSlices(tf.constant(values), tf.constant(rows), tf.constant([ROWS, WIDTH]))

    def coalesce():
        unique, positions = tf.unique(grad.indices)
        summed = tf.math.unsorted_segment_sum(grad.values, positions, tf.size(unique))
        return tf.IndexedSlices(summed, unique, grad.dense_shape)

    return (
        grad,
        coalesce,
        lambda: tf.linalg.global_norm([coalesce()]),
        lambda: tf.clip_by_global_norm([coalesce()], LIMIT),
        lambda: tf.math.is_finite(tf.nn.l2_loss(grad.values)),
    )


def theano_ways(rows, values):
    import scipy.sparse

    rows, values = rows[: LOOKUPS // 8], values[: LOOKUPS // 8]  # Here each value has an index of its own.
    indices = np.repeat(rows, WIDTH), np.tile(np.arange(WIDTH), len(rows))
    grad = scipy.sparse.coo_matrix((values.ravel(), indices), (ROWS, WIDTH))

    def clip():
        summed = grad.tocsr()
        return (summed * min(1, LIMIT / np.linalg.norm(summed.data))).tocoo()

    return (
        grad,
        lambda: grad.tocsr().tocoo(),
        lambda: np.linalg.norm(grad.tocsr().data),
        clip,
        lambda: np.isfinite(np.linalg.norm(grad.data)),
    )


def figures(framework):
    random = np.random.default_rng(0)
    rows, values = random.integers(LOOKUPS, size=LOOKUPS) * 30, random.random((LOOKUPS, WIDTH), np.float32)
    grad, *natives = globals()[f"{framework}_ways"](rows, values)
    wait = sys.modules["jax"].block_until_ready if framework == "jax" else lambda result: result
    tools = {
        "`coalesce`": lambda: gradbridge.coalesce(grad),
        "`global_norm`": lambda: gradbridge.global_norm(grad),
        "`clip_by_global_norm`": lambda: gradbridge.clip_by_global_norm(grad, LIMIT),
        "`all_finite`": lambda: gradbridge.all_finite(grad),
    }
    return {
        f"{name}, against native code": time_ratio(lambda a=tool: wait(a()), lambda b=native: wait(b()), 40)
        for (name, tool), native in zip(tools.items(), natives, strict=True)
    }
