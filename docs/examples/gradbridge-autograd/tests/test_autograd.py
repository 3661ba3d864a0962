import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd.extend import SparseObject, primitive, vspace
from autograd.tracer import getval

import gradbridge
from gradbridge.testing import Blocks, conformance_checks


def sparse_rows(indices, rows, shape):
    def add_to(dense):
        np.add.at(dense, indices, rows)
        return dense

    return SparseObject(vspace(np.zeros(shape, rows.dtype)), add_to)


@primitive
def without_rule(x):
    return 2 * x


BLOCKS = Blocks(
    backend="autograd",
    parameter=np.array,
    value=np.array,
    sum=anp.sum,
    tanh=anp.tanh,
    gradients=lambda loss, params: autograd.grad(loss)(params),
    cuts={
        "non_differentiable": lambda x: anp.round(x),
        "no_gradient_rule": lambda x: without_rule(x),
    },
    relu=lambda x: anp.maximum(x, 0.0),
    sqrt=lambda x: anp.sqrt(x),
    log=lambda x: anp.log(x),
    integer_parameter=np.array,
    sparse_rows=sparse_rows,
    options={"backend": "autograd"},
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("check", conformance_checks(BLOCKS), ids=str)
def test_conformance(check):
    check()


def test_it_is_found_by_entry_point_and_blames_an_index():
    def loss(params):
        choice = anp.argmax(params["scores"])
        return anp.sum(params["table"][choice] ** 2)

    report = gradbridge.diagnose(loss, {"scores": np.arange(3.0), "table": np.arange(1.0, 4.0)})
    assert (report.backend, report["table"].status) == ("autograd", "ok")
    assert report["scores"].cause == "non_differentiable"
    assert report["scores"].location.source == 'choice = anp.argmax(params["scores"])'


def test_an_unseen_cut_is_unknown_and_not_unused():
    report = gradbridge.diagnose(lambda p: anp.sum(getval(p[0]) * p[1]), [np.ones(2), np.ones(2)])
    assert [verdict.status for verdict in report.parameters] == ["unknown", "ok"]
