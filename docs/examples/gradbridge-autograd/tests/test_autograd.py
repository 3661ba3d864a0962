import subprocess
import sys

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd.extend import SparseObject, defvjp, primitive, vspace
from autograd.misc.optimizers import sgd
from autograd.tracer import getval

import gradbridge
from gradbridge.testing import Blocks, Route, conformance_checks


def sparse_rows(indices, rows, shape):
    def add_to(dense):
        np.add.at(dense, indices, rows)
        return dense

    return SparseObject(vspace(np.zeros(shape, rows.dtype)), add_to)


@primitive
def without_rule(x):
    return 2 * x


def by_hand(training):
    weights = dict(training.weights)
    for batch in training.batches:
        grads = autograd.grad(training.loss)(weights, batch)
        weights = {key: weights[key] - training.rate * grads[key] for key in weights}
    return weights


def by_sgd(training):
    def grad(weights, step):
        return autograd.grad(training.loss)(weights, training.batches[step])

    options = {"num_iters": len(training.batches), "step_size": training.rate, "mass": 0.0}
    return sgd(grad, dict(training.weights), **options)  # update


@primitive
def sigmoid(x):
    return 1 / (1 + np.exp(-x))


defvjp(sigmoid, lambda result, x: lambda g: g * result * (1 - result))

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
    sigmoid=lambda x: sigmoid(x),
    # An update by hand is plain NumPy, so its line is not known.
    routes=[Route("sgd", by_sgd), Route("by hand", by_hand, sees_weights=False)],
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


def test_gradbridge_run(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import autograd, autograd.numpy as np\n"
        "def loss(p):\n"
        "    return np.sum(np.round(p[0]).astype(int) * p[1] ** 2)\n"
        "params = [np.full(2, 1.2), np.ones(2)]\n"
        "for _ in range(5):\n"
        "    params = [p - 0.1 * g for p, g in zip(params, autograd.grad(loss)(params))]\n"
        "print(params)\n"
    )
    plain, watched = (
        subprocess.run([sys.executable, *command, script], capture_output=True, text=True, check=False)
        for command in ([], ["-m", "gradbridge", "run"])
    )
    assert (watched.returncode, watched.stdout) == (1, plain.stdout)
    assert "error[non_differentiable]" in watched.stderr and "train.py:3" in watched.stderr
