"""The figures of the JAX backend. `diagnose` compiles, so it is compared with a first call of jit(grad)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import sparse

import gradbridge
from tests.backends.jax.transformer import GPT, build
from tests.benchmarks import measuring
from tests.benchmarks.measuring import cost_of, in_new_process, time_ratio


def first_call(loss, params, ids):
    return jax.block_until_ready(jax.jit(jax.grad(loss))(params, ids))


def cost(name):
    fault = (lambda x: jnp.sqrt(x - jax.lax.stop_gradient(x))) if name == "nan" else None
    return cost_of(partial(first_call if name == "plain" else gradbridge.diagnose, *build(GPT(fault=fault))))


def native(loss, params, ids):
    return jax.value_and_grad(loss)(params, ids)


def adapted(loss, params, ids):
    value, grads = gradbridge.value_and_grad(loss, params, ids)
    return value, grads.tree()


def trainer(differentiate=native):
    loss, params, ids = build(GPT())
    optimizer = optax.adam(1e-4)
    state = [params, optimizer.init(params)]

    @jax.jit
    def step(params, moments, ids):
        value, grads = differentiate(loss, params, ids)
        updates, moments = optimizer.update(grads, moments)
        return value, optax.apply_updates(params, updates), moments

    def train():
        value, *state[:] = step(*state, ids)
        value.block_until_ready()

    return train


def densify_ratio():
    rows = jnp.asarray(np.random.default_rng(0).integers(50_000, size=(4096, 1)))
    matrix = sparse.BCOO((jnp.ones((4096, 128)), rows), shape=(50_000, 128))
    ways = (gradbridge.densify, jax.jit(lambda matrix: matrix.todense()))
    return time_ratio(*(lambda way=way: way(matrix).block_until_ready() for way in ways), 100)


def figures():
    # A process each, so that none finds what another has compiled.
    plain, healthy, with_nan = (
        in_new_process(__name__, "cost", name) for name in ("plain", "healthy", "nan")
    )
    step = trainer()
    return {
        measuring.HEALTHY: healthy[0] / plain[0],
        measuring.WITH_NAN: with_nan[0] / plain[0],
        measuring.PEAK: healthy[1] / plain[1],
        measuring.VALUE_AND_GRAD: time_ratio(trainer(adapted), step),
        measuring.DENSIFY: densify_ratio(),
        measuring.NAN_CHECK: time_ratio(jax.debug_nans(True)(step), step),
    }
