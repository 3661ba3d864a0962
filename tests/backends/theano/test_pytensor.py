"""What only PyTensor has."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph

import gradbridge
from tests.backends.theano.helpers import assert_matches_grad, shared, verdicts
from tests.support import python

OPERATIONS = {
    "einsum": lambda w: pt.einsum("ij,jk,kl->il", w, w.T, 2 * w),
    "pad": lambda w: pt.pad(w, 1, mode="edge"),
    "log_softmax": lambda w: pt.special.log_softmax(w, axis=1) + pt.logsumexp(w, axis=0),
    "batched_linear_algebra": lambda w: pt.linalg.cholesky(pt.stack([w @ w.T + np.eye(3)] * 2)),
    "kron": lambda w: pt.linalg.kron(w, w),
    "betainc": lambda w: pt.betainc(w[0], w[1], 0.4),
}
if hasattr(pt, "interp"):
    OPERATIONS["interp"] = lambda w: pt.interp(w[0], np.arange(3.0), w[1])


@pytest.mark.parametrize("name", OPERATIONS)
def test_op_has_the_real_gradient(name):
    w = shared("w", 3, 3)
    assert_matches_grad(pt.sum(pt.sin(OPERATIONS[name](w))), [w])


def test_batched_scan():
    w, row = shared("w", 2, 3), pt.dvector()
    sums = pytensor.scan(lambda x, total: x + total, row, pt.zeros((), "float64"))[0]
    report = gradbridge.diagnose(vectorize_graph(sums, {row: w}).sum(), [w], feed={})
    assert report.loss["total"] == pytest.approx(w.get_value().cumsum(axis=1).sum())
    assert report["w"].gradient.norm == pytest.approx(np.linalg.norm([[3, 2, 1]] * 2))


def test_minimize_has_a_path_from_its_arguments():
    w, x = shared("w"), pt.dscalar("x")
    optimize = pytest.importorskip("pytensor.tensor.optimize")  # The oldest releases have none.
    best, _ = optimize.minimize((x - w) ** 2, x)
    assert verdicts(gradbridge.diagnose(best, [w])) == {"w": "ok"}


def test_random_variable_in_place_of_its_value():
    w = shared("w")
    with pytest.raises(gradbridge.UsageError, match=r"model\.value_vars"):
        gradbridge.diagnose(w**2, [pt.random.normal(name="mu")])


def test_theano_beside_a_new_numpy_is_explained(tmp_path):
    """Only the record of an installation is needed, since nothing is imported to find this out."""
    record = tmp_path / "Theano_PyMC-1.1.2.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: Theano-PyMC\nVersion: 1.1.2\n")
    done = python("-m", "gradbridge", "backends", env={"PYTHONPATH": str(tmp_path)})
    assert "Python 3.10 with NumPy 1.21" in " ".join(done.stdout.split()), done.stdout + done.stderr


def test_older_release_gets_one_sentence(monkeypatch):
    monkeypatch.setattr(pytensor, "__version__", "2.25.5")
    w = shared("w")
    with pytest.raises(gradbridge.BackendUnavailableError, match=r"supports pytensor 2\.26 and newer"):
        gradbridge.diagnose(w**2, [w])
