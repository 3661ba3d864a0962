from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import sparse

import gradbridge
from tests.forms import (
    SHAPE,
    check_form,
    check_huge_table,
    check_limit,
    check_many_repeats,
    check_numbers_as_limits,
    check_overflowing_repeats,
    tools,
)

both_ways = pytest.mark.parametrize("run", [tools, jax.jit(tools)], ids=["eager", "jit"])


def dense(entries):
    return jnp.asarray(entries.dense())


def table(rows, values, shape):
    return sparse.BCOO((jnp.asarray(values), jnp.asarray(rows)[:, None]), shape=shape)


def rows(entries):
    return table(*entries, SHAPE)


def elements(entries):
    *indices, values = entries.elements()
    return sparse.BCOO((jnp.asarray(values), jnp.stack(indices, 1)), shape=SHAPE)


def bcsr(entries):
    return sparse.BCSR(tuple(map(jnp.asarray, entries.compressed())), shape=SHAPE)


@pytest.mark.parametrize(
    ("make", "dtype", "is_jitted"),
    [
        (dense, "float32", False),
        (dense, "complex64", True),
        (rows, "float32", True),
        (rows, "float16", False),
        (elements, "float32", False),
        (bcsr, "float32", True),
    ],
)
def test_every_form(make, dtype, is_jitted):
    stored = None if make is dense else lambda matrix: matrix.data
    check_form(make, dtype=dtype, run=jax.jit(tools) if is_jitted else tools, stored=stored)


@pytest.mark.parametrize(
    ("make", "dtype", "run"),
    [(rows, "bfloat16", tools), (elements, "float16", jax.jit(tools)), (bcsr, "bfloat16", jax.jit(tools))],
)
def test_half_precision_repeats_are_summed_in_single_precision(make, dtype, run):
    check_many_repeats(lambda entries: make(entries._replace(values=entries.values.astype(dtype))), run)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_array_as_the_limit(dtype):
    check_limit(jnp.asarray, lambda number: jnp.asarray(number, dtype))


def test_a_traced_limit():
    check_limit(jnp.asarray, float, jax.jit(gradbridge.clip_by_global_norm))
    check_limit(
        np.asarray, float, lambda g, limit: jax.jit(partial(gradbridge.clip_by_global_norm, g))(limit)
    )


def test_numbers_as_limits():
    check_numbers_as_limits(jnp.asarray)


@both_ways
def test_a_table_is_never_made_dense(run):
    check_huge_table(table, run)


def test_repeats_that_overflow():
    check_overflowing_repeats(rows)


def test_padding_counts_for_nothing_and_a_broadcast_batch_for_all():
    padded = sparse.BCOO((jnp.array([3.0, 7.0]), jnp.array([[0], [4]])), shape=(4,))
    batched = sparse.BCOO((jnp.ones((1, 1)), jnp.zeros((1, 1, 1), int)), shape=(16, 2))
    assert gradbridge.global_norm([padded, batched]) == 5


@both_ways
def test_models_keep_their_structure(run):
    state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    model = eqx.filter(eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0)), eqx.is_array)
    grads = {"nnx": state, "equinox": model}
    _, clipped, norm, *_ = run(grads)
    assert jax.tree.structure(clipped) == jax.tree.structure(grads)
    np.testing.assert_allclose(
        norm, sum((leaf**2).sum() for leaf in jax.tree.leaves(grads)) ** 0.5, rtol=1e-6
    )


def test_float0_and_numpy_beside_tracers():
    @jax.jit
    def clipped(weight):
        grads = jax.grad(lambda p: 3 * p[0] * p[1], allow_int=True)([weight, 1])
        (first, void, constant), norm = gradbridge.clip_by_global_norm([*grads, np.float32(4)], 2.5)
        assert void.dtype == jax.dtypes.float0
        return first, constant, norm

    assert list(clipped(1.0)) == [1.5, 2, 5]


def test_it_is_differentiable_and_works_under_vmap():
    batch = jnp.array([[3.0, 4.0], [0.3, 0.4]])
    np.testing.assert_allclose(jax.vmap(jax.grad(gradbridge.global_norm))(batch), [[0.6, 0.8]] * 2, rtol=1e-6)
