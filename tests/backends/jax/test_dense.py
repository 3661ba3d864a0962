import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import sparse

import gradbridge
from tests.across.programs import seeded


def rows(indices, values=None, length=4):
    values = np.ones((len(indices), 2), np.float32) if values is None else values
    return sparse.BCOO((values, np.array(indices, np.int32).reshape(-1, 1)), shape=(length, 2))


@seeded(20)
@given(
    st.sampled_from(["values", "rows", "batched", "bcsr"]),
    st.sampled_from([0, 1, 6]),
    st.sampled_from([np.float32, np.complex64, jnp.bfloat16]),
    st.integers(0, 99),
)
def test_each_form_equals_numpy(form, count, dtype, seed):
    rng = np.random.default_rng(seed)
    row, column = np.sort(rng.integers(3, size=count)), rng.integers(2, size=count)
    values = rng.integers(-4, 5, size=(count, 2)).astype(dtype)
    expected = np.zeros((3, 2), dtype)
    if form == "rows":
        matrix = rows(row, values, 3)
        np.add.at(expected, row, values)
    elif form == "batched":
        matrix = sparse.BCOO((values.T, np.stack([row, row[::-1]])[..., None]), shape=(2, 3))
        expected = expected.T
        np.add.at(expected, (np.arange(2)[:, None], np.stack([row, row[::-1]])), values.T)
    else:
        np.add.at(expected, (row, column), values[:, 0])
        if form == "values":
            matrix = sparse.BCOO((values[:, 0], np.stack([row, column], 1)), shape=(3, 2))
        else:
            matrix = sparse.BCSR((values[:, 0], column, np.searchsorted(row, np.arange(4))), shape=(3, 2))
    dense = gradbridge.densify(matrix, to="numpy")
    assert type(dense) is np.ndarray and dense.dtype == dtype
    np.testing.assert_array_equal(dense, expected)


def test_it_works_under_jit_and_is_differentiable():
    def total(values):
        return jnp.sum(gradbridge.densify({"table": rows([1, 1, 3], values)})["table"] ** 2)

    assert jax.jit(jax.grad(total))(jnp.ones((3, 2)))[:, 0].tolist() == [4, 4, 2]
    assert jax.jit(gradbridge.densify)(rows([1, 1]))[1].tolist() == [2, 2]


def test_clipping_sees_the_true_norm():
    assert np.isclose(optax.tree.norm(gradbridge.densify([rows([0, 0, 1])])), np.sqrt(10))


def test_a_real_sparse_gradient():
    matrix = sparse.BCOO.fromdense(
        jnp.eye(2), nse=3
    )  # The third entry is padding, with an index out of range.
    gradient = sparse.grad(lambda m: (m @ jnp.array([1.0, 2.0])).sum())(matrix)
    assert gradbridge.densify(gradient).tolist() == [[1, 0], [0, 2]]


def test_float0_becomes_zeros():
    params = {"count": jnp.array([1, 2], jnp.int8), "w": jnp.ones(2)}
    grads = jax.grad(lambda p: p["w"] @ p["count"], allow_int=True)(params)
    assert gradbridge.densify(grads)["count"].dtype == jnp.float32
    dense = gradbridge.densify(grads, like=params)
    assert (dense["count"].tolist(), dense["count"].dtype) == ([0, 0], jnp.int8) and dense["w"] is grads["w"]


class Layer(eqx.Module):
    table: object
    bias: object
    activation: object = jnp.tanh


def test_custom_containers_keep_their_structure():
    like = FrozenDict(layer=Layer(jnp.ones((4, 2)), jnp.ones(2)))
    dense = gradbridge.densify(FrozenDict(layer=Layer(rows([1, 1]), None)), like=like, to="numpy")
    assert jax.tree.structure(dense) == jax.tree.structure(like)
    assert type(dense["layer"].table) is np.ndarray and dense["layer"].bias.tolist() == [0, 0]
    assert gradbridge.densify(Layer(rows([1]), None)).bias is None


def test_a_model_as_like():
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    assert gradbridge.densify({"kernel": rows([0]), "bias": None}, like=model)["bias"].tolist() == [0, 0]
    state = nnx.State({"kernel": nnx.Param(rows([0])), "bias": nnx.Param(None)})
    dense = gradbridge.densify(state, like=model)
    assert isinstance(dense, nnx.State) and (dense["kernel"].shape, dense["bias"].shape) == ((4, 2), (2,))


@pytest.mark.parametrize(
    "matrix",
    [rows([4]), rows([-1]), sparse.BCSR((np.ones(1), np.array([7]), np.array([0, 1])), shape=(1, 2))],
)
def test_an_index_out_of_range_names_the_parameter(matrix):
    with pytest.raises(gradbridge.DensifyError, match=r"'layer\.table'.*out of range"):
        gradbridge.densify({"layer": Layer(matrix, None)})


def test_a_huge_result_is_refused():
    with pytest.raises(gradbridge.DensifyError, match=r"'table'.*GiB"):
        gradbridge.densify({"table": sparse.BCOO((np.ones(1), np.zeros((1, 2), int)), shape=(10**6, 10**6))})
