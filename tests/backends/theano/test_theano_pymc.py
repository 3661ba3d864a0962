"""What only Theano-PyMC has."""

import numpy as np
import pytest
import theano
import theano.tensor as tt
from theano.sandbox.rng_mrg import MRG_RandomStream
from theano.tensor.nnet import bn, conv2d
from theano.tensor.signal.pool import pool_2d

import gradbridge
from tests.backends.theano.helpers import assert_matches_grad, shared, verdicts
from tests.support import python


def test_convolutional_network_with_batch_norm_and_dropout():
    filters, gain, shift, head = (
        shared("filters", 2, 1, 3, 3),
        shared("gain", 8),
        shared("shift", 8),
        shared("head", 8, 3),
    )
    images, labels = tt.dtensor4("images"), tt.ivector("labels")
    features = pool_2d(tt.nnet.relu(conv2d(images, filters)), (2, 2), ignore_border=True).flatten(2)
    normal = bn.batch_normalization_train(features, gain, shift)[0]
    kept = normal * MRG_RandomStream(1).binomial(size=normal.shape, p=0.8, dtype="float64")
    loss = tt.nnet.categorical_crossentropy(tt.nnet.softmax(kept.dot(head)), labels).mean()
    feed = {images: np.random.RandomState(0).randn(4, 1, 6, 6), labels: [0, 1, 2, 1]}
    report = gradbridge.diagnose(loss, [filters, gain, shift, head], feed=feed)
    assert not report.findings and not report.structural

    def value(step):
        nudged = {**feed, filters: filters.get_value() + step}
        return gradbridge.diagnose(loss, [head], feed=nudged).loss["total"]

    slopes = [(value(step) - value(-step)) / 2e-6 for step in 1e-6 * np.eye(18).reshape(18, 2, 1, 3, 3)]
    assert report["filters"].gradient.norm == pytest.approx(np.linalg.norm(slopes), rel=1e-4)


@pytest.mark.parametrize("feed", [None, {}])
def test_draw_from_the_mrg_stream(feed):
    w, noise = shared("w", 2, 3), MRG_RandomStream(1)
    chances = tt.nnet.softmax(w)
    for name, draw in {
        "binomial": noise.binomial(size=(2, 3), p=chances),
        "multinomial": noise.multinomial(pvals=chances),
        "normal": noise.normal(size=(2, 3), avg=w),
    }.items():
        loss = tt.sum(draw * np.arange(3.0))
        report = gradbridge.diagnose(loss, [w], feed=feed)
        assert (report["w"].cause, report["w"].op) == ("non_differentiable", name)
        with pytest.raises(theano.gradient.NullTypeGradError):
            theano.grad(loss, w)


def test_mrg_stream_is_left_as_it_was():
    w, noise = shared("w", 2), MRG_RandomStream(1)
    gradbridge.diagnose(lambda params: tt.sum(w * noise.normal(size=(2,))), [w])
    np.testing.assert_array_equal(noise.uniform((2,)).eval(), MRG_RandomStream(1).uniform((2,)).eval())


def test_sparse_grad_with_repeated_rows():
    table = shared("table", 5, 2)
    loss = theano.sparse_grad(table[tt.constant([3, 0, 3])]).sum()
    report = assert_matches_grad(loss, [table])
    assert report["table"].gradient == (pytest.approx(np.sqrt(10)), "sparse", True)
    assert gradbridge.value_and_grad(loss, [table], feed={})[1]["table"][:, 0].tolist() == [1, 0, 0, 2, 0]


def test_consider_constant_op():
    w = shared("w", 2)
    report = gradbridge.diagnose(theano.gradient.consider_constant(w).sum(), [w])
    assert verdicts(report) == {"w": "blocked/stop_gradient"}


def test_with_test_values_switched_on():
    w, x = shared("w", 2), tt.dvector("x")
    x.tag.test_value = np.ones(2)
    with theano.config.change_flags(compute_test_value="raise"):
        loss = tt.sum(tt.log(1 + tt.exp(2000 * w * x)))
        assert gradbridge.diagnose(loss, [w], feed={x: np.ones(2)})["w"].status == "ok"
        assert gradbridge.value_and_grad(lambda p, data: tt.sum(w * data), [w], np.ones(2))[1]["w"].all()
        assert gradbridge.value_and_grad(tt.sum(w * x), [w])[1]["w"].tag.test_value.tolist() == [1, 1]
        assert theano.config.compute_test_value == "raise"


def test_a_theano_that_cannot_be_imported_is_explained(tmp_path):
    broken = {"THEANO_FLAGS": "floatX=no_such_type"}
    call = "import gradbridge; gradbridge.diagnose(lambda p: p, [1.0], backend='theano')"
    (tmp_path / "train.py").write_text("import theano")
    for arguments in (["-c", call], ["-m", "gradbridge", "run", tmp_path / "train.py"]):
        done = python(*arguments, env=broken)
        assert done.returncode == 1 and "Python 3.10 with NumPy 1.21" in " ".join(done.stderr.split())
