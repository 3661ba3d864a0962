"""The verdict on each op, against what a compiled `grad` really gives."""

import numpy as np
import pytest
import scipy.sparse

import gradbridge
from tests.backends.theano.helpers import (
    Double,
    DoubleWithRule,
    assert_matches_grad,
    real_gradients,
    shared,
    verdicts,
)
from tests.backends.theano.installed import (
    NAME,
    as_op,
    gradient,
    ifelse,
    library,
    sigmoid,
    softmax,
    sparse,
    stream,
    tt,
)
from tests.support import blamed, problems

if NAME == "theano":
    from theano.tensor.nlinalg import det, eigh, matrix_inverse
    from theano.tensor.slinalg import cholesky, solve
else:
    from pytensor.tensor.linalg import cholesky, det, eigh, solve
    from pytensor.tensor.linalg import inv as matrix_inverse


def positive_definite(w):
    return tt.dot(w, w.T) + np.eye(3)


SMOOTH = {
    "abs": abs,
    "power": lambda w: w**w,
    "special": lambda w: tt.gammaln(w) + tt.erf(w) + sigmoid(w),
    "modulo": lambda w: w % 0.3,
    "cast": lambda w: w.astype("float32"),
    "clip": lambda w: tt.clip(w, 0, 1),
    "switch": lambda w: tt.switch(w > 1, w, 0.1 * w),
    "reductions": lambda w: w.max(axis=0) + w.min() + w.prod(axis=1) + w.std() + w.mean(axis=0),
    "softmax": lambda w: softmax(w)[:, 0],
    "cumsum": lambda w: tt.cumsum(w, axis=1),
    "sort": lambda w: tt.sort(w, axis=1)[:, 0],
    "index_by_argmax": lambda w: w[tt.arange(3), w.argmax(axis=1)],
    "index_by_argsort": lambda w: w[0][tt.argsort(w[0])[:2]],
    "index_by_nonzero": lambda w: w[tt.nonzero(w)],
    "index_by_mask": lambda w: w[w > 1],
    "slices": lambda w: w[::-1, 1:].reshape((-1,)),
    "set_subtensor": lambda w: tt.set_subtensor(tt.zeros((5, 3))[1:4], w),
    "inc_subtensor": lambda w: tt.inc_subtensor(w[[0, 0]], w[1:]),
    "join": lambda w: tt.concatenate([w, tt.stack([w[0], w[1]])]),
    "repeat": lambda w: tt.repeat(tt.tile(w, (1, 2)), 2, axis=0),
    "triangle": lambda w: tt.tril(w) + tt.diag(tt.diag(w)),
    "tensordot": lambda w: tt.tensordot(w, tt.outer(w[0], w[1]), 1),
    "cholesky": lambda w: solve(cholesky(positive_definite(w)), w[0]),
    "inverse": lambda w: matrix_inverse(positive_definite(w)),
    "determinant": det,
    "eigenvalues": lambda w: eigh(positive_definite(w))[0],
    "ifelse": lambda w: ifelse(w.sum() > 0, w, -w),
    "grad_clip": lambda w: gradient.grad_clip(w, -0.01, 0.01) + gradient.grad_clip(w, -1, 1) / 9,
    "grad_scale": lambda w: gradient.grad_scale(w, -2.0),
    "second_order": lambda w: library.grad(tt.sum(tt.tanh(w)), w),
    "own_rule": lambda w: DoubleWithRule(lambda x, cotangent: 3 * cotangent)(w),
    "rule_without_cotangent": lambda w: DoubleWithRule(lambda x, cotangent: x.ones_like())(w),
    "noise_of_its_shape": lambda w: w + stream().normal(size=(w.shape[0], w.shape[1])),
}

SILENT = {
    "floor": lambda w: tt.floor(3 * w),
    "ceil": lambda w: tt.ceil(w),
    "round": lambda w: tt.round(w, mode="half_to_even"),
    "trunc": lambda w: tt.trunc(w),
    "sign": lambda w: tt.sgn(w) if NAME == "theano" else tt.sign(w),
    "floor_divide": lambda w: w // 0.3,
    "gt": lambda w: w > 1,
    "eq": lambda w: tt.eq(w, 1),
    "cast to int64": lambda w: w.astype("int64"),
    "argmax": lambda w: w.argmax(axis=1),
    "argsort": lambda w: tt.argsort(w),
    "switch": lambda w: tt.switch(w, 1.0, 2.0),
    "disconnected_grad": lambda w: gradient.disconnected_grad(w),
    "zero_grad": lambda w: gradient.zero_grad(w),
    "DoubleWithRule": lambda w: DoubleWithRule(lambda x, cotangent: x.zeros_like())(w),
}

REFUSED = {
    "normal": ("non_differentiable", lambda w: stream().normal(w, 1.0)),
    "poisson": ("non_differentiable", lambda w: stream().poisson(w)),
    "<lambda>": ("left_framework", lambda w: as_op([tt.dmatrix], [tt.dmatrix])(lambda w: 2 * w)(w)),
    "undefined_grad": ("no_gradient_rule", lambda w: gradient.undefined_grad(w)),
    "Double": ("no_gradient_rule", lambda w: Double()(w)),
    "DoubleWithRule": (
        "no_gradient_rule",
        lambda w: DoubleWithRule(lambda x, _: gradient.grad_not_implemented(Double(), 0, x))(w),
    ),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_differentiable_op_has_the_real_gradient(name):
    w = shared("w", 3, 3)
    assert_matches_grad(tt.sum(tt.sin(SMOOTH[name](w))), [w])


@pytest.mark.parametrize("feed", [None, {}])
@pytest.mark.parametrize("name", SILENT)
def test_op_that_silently_gives_no_gradient_is_named(name, feed):
    w, scale = shared("w", 3, 3), shared("scale")
    loss = tt.sum(tt.sin(1 + SILENT[name](w)) * scale)
    report = gradbridge.diagnose(loss, [w, scale], feed=feed)
    cause = "stop_gradient" if name.endswith(("_grad", "Rule")) else "non_differentiable"
    assert verdicts(report) == {"w": f"blocked/{cause}", "scale": "ok"}
    assert report["w"].op == name and blamed(report["w"]).startswith(f'"{name}": lambda')
    assert not real_gradients(loss, [w])[0].any()


@pytest.mark.parametrize("feed", [None, {}])
@pytest.mark.parametrize("name", REFUSED)
def test_op_at_which_grad_raises_blocks_other_paths_too(name, feed):
    w, scale = shared("w", 3, 3), shared("scale")
    cause, operation = REFUSED[name]
    loss = tt.sum(tt.sin(1 + operation(w)) * scale) + tt.sum(w**2)
    report = gradbridge.diagnose(loss, [w, scale], feed=feed)
    assert verdicts(report) == {"w": f"blocked/{cause}", "scale": "ok"}
    assert report["w"].op == name and len(problems(report)) == 1
    with pytest.raises((NotImplementedError, gradient.NullTypeGradError)):
        library.grad(loss, w)


def test_draw_that_only_picks_an_index_is_no_fault():
    logits = shared("logits", 4, 2)
    chances = softmax(logits)
    action = stream().binomial(1, chances[:, 1])
    assert_matches_grad(-tt.sum(tt.log(chances[tt.arange(4), action])), [logits])


@pytest.mark.parametrize("feed", [None, {}])
def test_draw_behind_a_comparison_still_makes_grad_raise(feed):
    w = shared("w", 3)
    loss = tt.sum(w * (stream().normal(w, 1.0) > 0))
    assert verdicts(gradbridge.diagnose(loss, [w], feed=feed)) == {"w": "blocked/non_differentiable"}
    with pytest.raises(gradient.NullTypeGradError):
        library.grad(loss, w)


def test_op_without_a_rule_is_no_fault_on_data_or_behind_a_stop():
    w, x = shared("w", 3), tt.dvector("x")
    loss = tt.sum(w * Double()(x) * gradient.disconnected_grad(Double()(w)))
    assert_matches_grad(loss, [w], {x: np.ones(3)})


@pytest.mark.parametrize("read", [lambda w: w.shape[0], tt.zeros_like, tt.ones_like, lambda w: w.size])
def test_reading_only_a_shape_is_no_use(read):
    w, b = shared("w", 3), shared("b", 3)
    report = gradbridge.diagnose(tt.sum(b * b + read(w)), [w, b], feed={})
    assert verdicts(report) == {"w": "unused/never_read", "b": "ok"}


@pytest.mark.parametrize(
    "total",
    [
        lambda terms: tt.add(*terms),
        tt.sum,
        lambda terms: tt.concatenate([term[None] for term in terms]).sum(),
    ],
)
def test_sum_of_very_many_terms(total):
    params = [shared(f"w{index}") for index in range(70)]
    report = gradbridge.diagnose(total([(1 + n) * w for n, w in enumerate(params)]), params, feed={})
    assert [verdict.gradient.norm for verdict in report.parameters] == list(range(1, 71))


@pytest.mark.parametrize(
    "use",
    [
        lambda links, w: sparse.structured_dot(links, w),
        lambda links, w: sparse.dot(links, w),
        lambda links, w: sparse.dense_from_sparse(links.T) * w,
        lambda links, w: sparse.sp_sum(links * links, axis=0) + w,
    ],
)
def test_sparse_parameter(use):
    links = library.shared(scipy.sparse.csr_matrix(np.eye(3) + np.eye(3, k=1)), name="links")
    w = shared("w", 3, 3)
    report = assert_matches_grad(tt.sum(tt.sin(use(links, w))), [links, w])
    assert report["links"].shape == (3, 3)


def test_sparse_gradient_is_reported_as_such():
    links = library.shared(scipy.sparse.csc_matrix(np.eye(3)), name="links")
    report = gradbridge.diagnose(sparse.structured_dot(links, tt.ones((3, 2))).sum(), [links], feed={})
    assert report["links"].gradient == (pytest.approx(np.sqrt(12)), "sparse", False)
