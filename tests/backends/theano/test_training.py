"""value_and_grad and densify."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import gradbridge
from gradbridge.plugin import intercept
from tests.across.programs import seeded
from tests.backends.theano.helpers import shared
from tests.backends.theano.installed import NAME, gradient, library, sparse, stream, tt
from tests.support import python


@pytest.fixture
def compiled():
    """The functions that are compiled during the test."""
    functions = []

    def record(original, *args, **options):
        functions.append(original(*args, **options))
        return functions[-1]

    with intercept(library, "function", record):
        yield functions


def test_without_feed_the_result_goes_into_updates():
    w, x = shared("w", 2), tt.dvector("x")
    value, grads = gradbridge.value_and_grad(tt.sum((w - x) ** 2), [w])
    train = library.function([x], value, updates=[(p, p - 0.25 * g) for g, p in grads.pairs()])
    for _ in range(30):
        train([3.0, 4.0])
    np.testing.assert_allclose(w.get_value(), [3, 4], rtol=1e-6)


def test_with_feed_it_compiles_once_and_applies_default_updates_once(compiled):
    w, x, count = shared("w", 2), tt.dvector("x"), library.shared(0.0)
    count.default_update = count + 1
    loss = tt.sum(w * x) + count
    for step in range(3):
        value, grads = gradbridge.value_and_grad(loss, [w], feed={x: [step, 1]})
        assert value == pytest.approx(w.get_value() @ [step, 1] + step)
        assert grads["w"].tolist() == [step, 1] and count.get_value() == step + 1
    assert len(compiled) == 1


def test_a_loss_scale_is_in_the_gradients_and_not_in_the_loss():
    w = library.shared(np.array([1.0, 2.0], "float32"), name="w")
    value, grads = gradbridge.value_and_grad((w**2).sum(), [w], feed={}, scale=1024.0)
    assert value == 5 and grads["w"].tolist() == [2048, 4096] and grads["w"].dtype == "float32"


def test_plain_parameters_fed_by_name():
    read, unread = tt.dvector("read"), tt.dvector("unread")
    feed = {"read": [1, 2], "unread": [3]}
    terms = {"square": tt.sum(read**2), "first": read[0]}
    value, grads = gradbridge.value_and_grad(terms, [read, unread], feed=feed, missing="zeros")
    assert (value, grads["read"].tolist(), grads["unread"].tolist()) == (6, [3, 4], [0])


def test_function_on_new_batches_is_not_compiled_again(compiled):
    w, mean = shared("w", 2), library.shared(np.zeros(2))

    def loss(params, x, weight):
        mean.default_update = mean + x
        return tt.sum(params["w"] * x) * weight + mean.sum(), {"x": tt.constant(x) * 2, "note": "kept"}

    for step in range(1, 6):
        batch, weight = np.array([step, 1.0]), np.array(step / 7)
        (_, aux), grads = gradbridge.value_and_grad(loss, {"w": w}, batch, weight, has_aux=True)
        np.testing.assert_allclose(grads["w"], batch * weight)
        assert (aux["x"].tolist(), aux["note"]) == ([2 * step, 2], "kept")
    assert mean.get_value().tolist() == [15, 5] and len(compiled) == 2


def test_function_that_changes_its_graph_gets_the_new_gradient():
    w = shared("w", 2)
    for operation, derivative in [(tt.sin, np.cos), (tt.exp, np.exp), (tt.sin, np.cos)]:
        _, grads = gradbridge.value_and_grad(lambda p, f: f(p[0]).sum(), [w], operation)
        np.testing.assert_allclose(grads["w"], derivative(w.get_value()))


def test_two_models_of_one_form_keep_their_own_state():
    models = [(shared("w", 2, seed=seed), library.shared(0.0)) for seed in (1, 2)]
    for w, count in models * 2:
        count.default_update = count + 1
        _, grads = gradbridge.value_and_grad(lambda p, count: tt.sum(p[0] ** 2) + count, [w], count)
        np.testing.assert_allclose(grads["w"], 2 * w.get_value())
    assert [count.get_value() for _, count in models] == [2, 2]


def test_noise_differs_from_call_to_call(compiled):
    w, noise = shared("w", 2), stream()
    draws = [
        gradbridge.value_and_grad(lambda p: tt.sum(w * noise.normal(size=(2,))), [w])[1]["w"] for _ in "abcd"
    ]
    assert len({draw[0] for draw in draws}) == 4 and len(compiled) == 2


@pytest.mark.parametrize("feed", [None, {}])
@pytest.mark.parametrize("cut", [tt.floor, gradient.disconnected_grad, gradient.undefined_grad])
def test_missing(cut, feed):
    w, b, steps = shared("w", 2), shared("b", 2), library.shared(3, name="steps")
    arguments = tt.sum(cut(w) + b**2) * steps, [w, b, steps]
    with pytest.raises(gradbridge.GradientError, match=r"no gradient reaches .*w"):
        gradbridge.value_and_grad(*arguments, feed=feed)
    assert gradbridge.value_and_grad(*arguments, feed=feed, missing="none")[1]["w"] is None
    grads = gradbridge.value_and_grad(*arguments, feed=feed, missing="zeros")[1]
    assert list(grads) == ["w", "b"] and isinstance(grads["w"], np.ndarray) == (feed is not None)
    dense = gradbridge.densify(dict(grads), to="numpy")
    assert dense["w"].tolist() == [0, 0] and np.allclose(dense["b"], 6 * b.get_value())


@pytest.mark.parametrize("feed", [None, {}])
def test_sparse_parameter_gets_a_dense_gradient(feed):
    links = library.shared(scipy.sparse.csr_matrix(np.eye(2)), name="links")
    unused = library.shared(scipy.sparse.csr_matrix(np.eye(2)), name="unused")
    loss = sparse.structured_dot(links, tt.constant([[1.0], [2.0]])).sum()
    grads = gradbridge.value_and_grad(loss, [links, unused], feed=feed, missing="zeros")[1]
    dense = gradbridge.densify(dict(grads), to="numpy")
    assert dense["links"].tolist() == [[1, 0], [0, 2]] and dense["unused"].tolist() == [[0, 0], [0, 0]]


def test_symbolic_sparse_gradient_stays_differentiable():
    links, w = library.shared(scipy.sparse.csr_matrix(np.eye(2)), name="links"), shared("w", 2, 1)
    found = library.grad(sparse.structured_dot(links, w).sum(), links)
    ((dense, variable),) = gradbridge.densify([(found, links)])
    assert variable is links and gradbridge.densify(dense) is dense
    np.testing.assert_allclose(dense.eval(), np.diag(w.get_value()[:, 0]))
    with pytest.raises(gradbridge.DensifyError, match=r"'links'.*32 bytes"):
        gradbridge.densify(found, like=links, max_bytes=31)
    squared = gradbridge.densify(links * links)
    assert library.grad(squared.sum(), links).eval().toarray().tolist() == [[2, 0], [0, 2]]


def test_symbolic_values_that_are_no_gradient():
    w, x = shared("w", 2), tt.dvector("x")
    for absent in (None, gradient.disconnected_type()):
        assert gradbridge.densify([absent], like=[w], to="numpy")[0].tolist() == [0, 0]
    with pytest.raises(gradbridge.DensifyError, match="'w': it is undefined"):
        gradbridge.densify(gradient.NullType("no rule")(), like=w)
    with pytest.raises(gradbridge.UsageError, match="depends on x"):
        gradbridge.densify(w * x, to="numpy")


@seeded(60)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5), st.integers(-4, 4)), max_size=12),
    st.sampled_from(["coo", "csr", "csc", "bsr", "lil", "dok", "dia"]),
    st.sampled_from(["float32", "float64", "complex64"]),
)
def test_scipy_matrix_against_numpy(entries, form, dtype):
    rows, columns, values = np.array(entries, int).reshape(-1, 3).T
    expected = np.zeros((4, 6), dtype)
    np.add.at(expected, (rows, columns), values)
    matrix = scipy.sparse.coo_matrix((values.astype(dtype), (rows, columns)), (4, 6)).asformat(form)
    stored = matrix.nnz
    dense = gradbridge.densify(matrix)
    assert type(dense) is np.ndarray and dense.dtype == dtype and matrix.nnz == stored
    np.testing.assert_array_equal(dense, expected)


def test_repeated_entries_of_a_compressed_matrix_are_summed():
    matrix = scipy.sparse.csr_matrix(([1.0, 2.0, 4.0], [1, 0, 1], [0, 3, 3]), (2, 2))
    assert gradbridge.densify(matrix).tolist() == [[2, 5], [0, 0]] and matrix.nnz == 3


@pytest.mark.parametrize("index", [-1, 2])
@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr"])
def test_index_out_of_range_is_refused(form, index):
    matrix = scipy.sparse.eye(2, format=form)
    (matrix.col if form == "coo" else matrix.indices)[0] = index
    with pytest.raises(gradbridge.DensifyError, match=f"'table': the index {index} is out of range"):
        gradbridge.densify({"table": matrix})


def test_huge_matrix_is_refused():
    with pytest.raises(gradbridge.DensifyError, match=r"'table'.*max_bytes"):
        gradbridge.densify({"table": scipy.sparse.coo_matrix((10**6, 10**6))})


def test_scipy_matrices_and_the_plugin_need_neither_library():
    program = f"""
import sys, scipy.sparse, gradbridge
from gradbridge.contract.registry import registry
backend = registry().named({NAME!r})
backend.examples(), backend.owns(1.0)
print(gradbridge.densify(scipy.sparse.eye(2)).sum(), {NAME!r} in sys.modules)
"""
    assert python("-c", program).stdout.split() == ["2.0", "False"]
