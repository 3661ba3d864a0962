import numpy as np
import pytest
import scipy.sparse

import gradbridge
from tests.backends.theano.installed import gradient, library, sparse, tt
from tests.forms import SHAPE, Entries, check_form, check_limit, check_tuples, tools


def coo(entries):
    *indices, values = entries.elements()
    return scipy.sparse.coo_matrix((values, indices), SHAPE)


def csr(entries):
    return scipy.sparse.csr_matrix(entries.compressed(), SHAPE)


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr", "lil", "dok", "dia"])
def test_scipy_matrices(form):
    make = {"coo": coo, "csr": csr}.get(form) or (lambda entries: coo(entries).tocsr().asformat(form))
    check_form(make, stored=lambda matrix: matrix.tocoo().data)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("symbol", "make"), [(tt.matrix, Entries.dense), (sparse.csr_matrix, csr)])
def test_symbolic_gradients(symbol, make):
    first, second = symbol(dtype="float32"), symbol(dtype="float32")
    summed, clipped, *scalars = tools([first, second])
    compiled = library.function([first, second], [*summed, *clipped, *scalars])

    def run(grads):
        results = compiled(grads["table"], grads["rest"][1][0])
        nestings = [{"table": a, "rest": [None, (b,)]} for a, b in (results[:2], results[2:4])]
        return *nestings, *results[4:]

    check_form(make, run=run, stored=(lambda matrix: matrix.data) if make is csr else None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_symbolic_limit(dtype):
    values, limit = tt.vector(dtype="float32"), tt.scalar(dtype=dtype)
    (clipped,), norm = gradbridge.clip_by_global_norm([values], limit)
    compiled = library.function([values, limit], [clipped, norm])

    def clip(grads, number):
        clipped, norm = compiled(*grads, number)
        return [clipped], norm

    check_limit(np.asarray, np.dtype(dtype).type, clip)


def test_a_shared_limit_for_numpy_arrays():
    (clipped,), _ = gradbridge.clip_by_global_norm([np.array([3.0, 4.0])], library.shared(2.5))
    assert clipped.eval().tolist() == [1.5, 2]


def test_tuples_of_shared_variables():
    check_tuples(library.shared, tt.constant, lambda result: result.eval())


def test_disconnected_undefined_and_numeric_gradients_beside_symbolic_ones():
    weight = library.shared(np.array([3.0]))
    absent = gradient.DisconnectedType()()
    (clipped, same, constant), norm = gradbridge.clip_by_global_norm([weight, absent, np.array(4.0)], 2.5)
    assert same is absent and (clipped.eval(), constant.eval(), norm.eval()) == (1.5, 2, 5)
    with pytest.raises(gradbridge.UsageError, match="undefined"):
        gradbridge.global_norm(gradient.grad_undefined(tt.exp, 0, weight))
