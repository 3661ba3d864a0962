"""The JAX rows of the speed table."""

import contextlib
import io
import statistics
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import sparse

import gradbridge
from gradbridge_jax import dense, training
from tests.backends.jax.transformer import GPT, build
from tests.benchmarks.measuring import (
    Figure,
    compiled_watch_figures,
    densify_profile,
    peak_mib,
    seconds_of,
    time_ratio,
    time_ratios,
)

FIRST_CALL = "first jit(grad) call"


def first_call(loss, params, ids):
    """A new function each time, so that it is traced and compiled again."""
    return jax.block_until_ready(jax.jit(jax.grad(lambda params, ids: loss(params, ids)))(params, ids))


def prepared(name):
    loss, params, ids = build(GPT())
    return partial(first_call if name == "plain" else getattr(gradbridge, name), loss, params, ids)


def diagnosis_figures():
    plain = prepared("plain")
    plain()
    names = ("connectivity", "diagnose")
    rounds = [[seconds_of(work) for work in (plain, *map(prepared, names))] for _ in range(3)]
    ratios = [statistics.median(times[index] / times[0] for times in rounds) for index in (1, 2)]
    baseline = statistics.median(times[0] for times in rounds)
    plain_peak, peak = (  # The compiler's own peak differs from one process to the next.
        statistics.median(peak_mib(__name__, "prepared", name) for _ in range(5))
        for name in ("plain", "diagnose")
    )
    yield Figure("connectivity", FIRST_CALL, ratios[0], 0.15)
    yield Figure("diagnose, healthy", FIRST_CALL, ratios[1], 1.2, peak)
    yield Figure("diagnose, peak memory", FIRST_CALL, peak / plain_peak, 1.2, peak)

    cut = build(GPT(fault=jax.lax.stop_gradient))
    yield Figure(
        "diagnose, with a cut", FIRST_CALL, seconds_of(partial(gradbridge.diagnose, *cut)) / baseline
    )
    spoiled = build(GPT(fault=lambda x: jnp.sqrt(x - jax.lax.stop_gradient(x))))
    seconds = seconds_of(partial(gradbridge.diagnose, *spoiled))
    yield Figure("diagnose, with a NaN", FIRST_CALL, seconds / baseline)
    jax.clear_caches()  # Both run operation by operation, and neither may find the other's kernels.
    yield Figure(
        "jax_debug_nans, with that NaN", FIRST_CALL, seconds_of(partial(debug_nans, *spoiled)) / baseline
    )


def debug_nans(*problem):
    quiet = contextlib.redirect_stdout(io.StringIO())
    with jax.debug_nans(True), quiet, contextlib.suppress(FloatingPointError):
        first_call(*problem)
        raise AssertionError("the NaN was missed")


def trainer(differentiate):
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


def native(loss, params, ids):
    return jax.value_and_grad(loss)(params, ids)


def adapted(loss, params, ids):
    value, grads = gradbridge.value_and_grad(loss, params, ids)
    return value, grads.tree()


def native_then_zeros(loss, params, ids):
    value, grads = native(loss, params, ids)
    return value, grads, training._all_zero(dict(enumerate(jax.tree.leaves(grads))))


def training_figures():
    plain = trainer(native)
    yield Figure("value_and_grad, under jit", "jitted step", time_ratio(trainer(adapted), plain), 1.1)

    loss, params, ids = build(GPT())
    problem = (jax.jit(loss), params, ids)
    ways = (adapted, native_then_zeros, native)
    *works, baseline = (lambda way=way: jax.block_until_ready(way(*problem)) for way in ways)
    ratio, floor = time_ratios(works, baseline, seconds=30)
    yield Figure("value_and_grad, of a jitted loss", "jax.value_and_grad", ratio, 1.1)
    yield Figure("floor: that call, then the search for zeros", "jax.value_and_grad", floor)

    def checked():
        with jax.debug_nans(True):
            plain()

    yield Figure("jax_debug_nans, healthy", "jitted step", time_ratio(checked, plain))
    yield from compiled_watch_figures(lambda: trainer(native), "jitted step")


def densify_figures():
    rng = np.random.default_rng(0)
    shape = (50_000, 128)
    rows = jnp.asarray(rng.integers(shape[0], size=(4096, 1)))
    by_rows = sparse.BCOO((jnp.ones((4096, 128)), rows), shape=shape)
    pairs = np.stack([np.sort(rng.integers(shape[0], size=500_000)), rng.integers(128, size=500_000)], 1)
    by_values = sparse.BCOO((jnp.ones(500_000), jnp.asarray(pairs)), shape=shape, indices_sorted=True)
    forms = {"BCOO rows": by_rows, "BCOO": by_values, "BCSR": sparse.BCSR.from_bcoo(by_values)}
    compiled = jax.jit(lambda matrix: matrix.todense())

    def floor(matrix):
        result = compiled(matrix)
        np.asarray(matrix.indices).max()
        return result

    for name, matrix in forms.items():
        yield from densify_profile(
            name, matrix, dense.densify, floor, compiled, "jitted todense", lambda x: x.block_until_ready()
        )


def figures():
    yield from diagnosis_figures()
    yield from training_figures()
    yield from densify_figures()
