"""Each loss sends `a` through one construct, beside a healthy `b`."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback

import gradbridge
from tests.support import blamed, problems


def start():
    return {"a": jnp.array([0.5, 1.5, 2.5]), "b": jnp.array([0.1, 0.2, 0.3])}


def loss_through(construct):
    return lambda p: jnp.sum(jnp.tanh(construct(p["a"]) * p["b"] + p["b"]))


def with_backward(rule, primal=lambda x: x):
    function = jax.custom_vjp(primal)
    function.defvjp(lambda x: (function(x), x), lambda x, cotangent: (rule(x, cotangent),))
    return function


DROPS = with_backward(lambda x, g: jnp.zeros_like(g))
NUMPY_BACKWARD = with_backward(lambda x, g: np.asarray(g) * np.cosh(np.asarray(x)), jnp.sinh)
NUMPY_BOTH_WAYS = with_backward(lambda x, g: g * np.cosh(np.asarray(x)), lambda x: jnp.asarray(np.sinh(x)))
KEY = jax.random.key(0)


def filled_ref(a):
    ref = jax.new_ref(jnp.zeros(3))
    lax.fori_loop(0, 3, lambda i, _: jax.ref.set(ref, i, 2 * a[i]), None)
    return ref[...]


def logged(a):
    a.sum().item()
    np.asarray(lax.stop_gradient(a))
    jax.debug.callback(lambda _: None, a)
    return a


def logged_by_callback(a):
    io_callback(lambda _: None, None, a)
    return a


def logged_by_format(a):
    assert f"{a.sum():.3f}"
    return a


def late_carry(a):
    """The parameter reaches the result only in the third iteration."""
    return lax.scan(lambda c, _: ((a, c[0], c[1]), None), (jnp.ones(3),) * 3, length=3)[0][2]


HEALTHY = {
    "sort": lambda a: jnp.sort(a) + jnp.median(a),
    "top_k_values": lambda a: lax.top_k(a, 2)[0].sum(),
    "solve": lambda a: jnp.linalg.solve(jnp.diag(a), jnp.ones(3)),
    "softmax_family": lambda a: jax.nn.logsumexp(a) + jax.nn.log_softmax(a) + jax.nn.leaky_relu(a),
    "optax_loss": lambda a: optax.softmax_cross_entropy_with_integer_labels(a[None], jnp.array([1])),
    "inner_gradient": lambda a: jax.grad(lambda x: jnp.sin(x * a).sum())(jnp.ones(3)),
    "complex": lambda a: jnp.abs(jnp.fft.fft(a)),
    "bfloat16": lambda a: a.astype(jnp.bfloat16).astype(jnp.float32),
    "barrier": lambda a: lax.optimization_barrier((a, 2 * a))[0],
    "while_on_data": lambda a: a * lax.while_loop(lambda c: c < 2, lambda c: c + 1.0, 0.0),
    "numpy_on_data": lambda a: a * np.log(jnp.arange(2.0, 5.0)),
    "numpy_backward_rule": NUMPY_BACKWARD,
    "numpy_rule": NUMPY_BOTH_WAYS,
    "ref": filled_ref,
    "logged": logged,
    "late_carry": late_carry,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name):
    loss = loss_through(HEALTHY[name])
    report = gradbridge.diagnose(loss, start())
    assert report.findings == (), report
    real = jax.grad(loss)(start())["a"]
    np.testing.assert_allclose(report["a"].gradient.norm, np.linalg.norm(real), rtol=1e-2)


SILENT = {
    "top_k": ("non_differentiable", lambda a: lax.top_k(a, 3)[1]),
    "argsort": ("non_differentiable", lambda a: jnp.argsort(a)),
    "categorical": ("non_differentiable", lambda a: jax.random.categorical(KEY, a)),
    "bernoulli": ("non_differentiable", lambda a: jax.random.bernoulli(KEY, a)),
    "floor_divide": ("non_differentiable", lambda a: a // 1),
    "astype": ("non_differentiable", lambda a: a.astype(int)),
    "sign": ("non_differentiable", lambda a: jax.checkpoint(jax.vmap(lambda v: jnp.sign(v)))(a)),
    "greater": ("non_differentiable", lambda a: lax.cond(a[0] > 0, lambda: 1.0, lambda: 2.0)),
    "less": ("non_differentiable", lambda a: lax.while_loop(lambda c: c < a[1], lambda c: c + 1.0, 0.0)),
    "less_equal": ("non_differentiable", lambda a: 1.0 if a[0] <= 1 else 2.0),
    "greater_equal": ("non_differentiable", lambda a: jnp.arange(3.0)[a >= 1].sum()),
    "item": ("left_framework", lambda a: a.sum().item()),
    "<lambda>": ("stop_gradient", lambda a: DROPS(a)),
    "clip": ("zeroed", lambda a: jnp.clip(a, 5, 6)),
    "subtract": ("zeroed", lambda a: a - a),
    "cond": ("zeroed", lambda a: lax.cond(KEY.ndim == 0, lambda: 1.0, lambda: a.sum())),
    "relu": ("zeroed", lambda a: NUMPY_BOTH_WAYS(filled_ref(jax.nn.relu(-a)))),
}


@pytest.mark.parametrize("op", SILENT)
def test_silent_zeros(op):
    cause, construct = SILENT[op]
    report = gradbridge.diagnose(loss_through(construct), start())
    assert (report["a"].cause, report["a"].op, report["b"].status) == (cause, op, "ok"), report
    assert blamed(report["a"]).startswith(f'"{op}":') and not problems(report)[0].likely
    assert not jax.grad(loss_through(construct))(start())["a"].any()


RAISING = {
    "in_jit": ("left_framework", jax.jit(lambda a: np.log(a))),
    "in_vmap": ("left_framework", jax.vmap(lambda a: np.log(a))),
    "in_scan": ("left_framework", lambda a: lax.map(lambda v: np.log(v), a)),
    "math": ("left_framework", lambda a: math.exp(a[0])),
    "callback": ("left_framework", lambda a: a + jax.pure_callback(np.sin, a, a)),
    "while": ("no_gradient_rule", lambda a: a + lax.while_loop(lambda c: c.sum() < 9, lambda c: 2 * c, a)),
    "betainc": ("no_gradient_rule", lambda a: jax.scipy.special.betainc(a, 2.0, 0.5)),
}


@pytest.mark.parametrize("name", RAISING)
def test_one_parameter_for_which_jax_raises(name):
    cause, construct = RAISING[name]
    with pytest.raises((TypeError, ValueError)):
        jax.grad(loss_through(construct))(start())
    report = gradbridge.diagnose(loss_through(construct), start())
    assert (report["a"].cause, report["b"].status) == (cause, "ok"), report
    assert blamed(report["a"]).startswith(f'"{name}":')
    assert bool(report.caveats) == (name == "in_vmap")
    assert gradbridge.connectivity(loss_through(construct), start())["total"]["a"].cause == cause


@pytest.mark.parametrize(
    ("construct", "text"), [(logged_by_callback, "io_callback"), (logged_by_format, ":.3f")]
)
def test_logging_that_jax_refuses_is_reported(construct, text):
    with pytest.raises((TypeError, ValueError)):
        jax.grad(loss_through(construct))(start())
    report = gradbridge.diagnose(loss_through(construct), start())
    assert report["a"].cause == "left_framework" and text in blamed(report["a"]), report


NONFINITE = {
    "std": ("backward", lambda a: jnp.std(a[0] * jnp.ones(3))),
    "sqrt": ("backward", lambda a: lax.scan(lambda c, v: (c + jnp.sqrt(v - 0.5), c), 1.0, a)[1]),
    "log": ("forward", lambda a: jnp.log(jax.nn.softmax(200 * a))),
    "cholesky": ("forward", lambda a: jnp.linalg.cholesky(-jnp.diag(a))[0]),
}


@pytest.mark.parametrize("op", NONFINITE)
def test_nonfinite(op):
    cause, construct = NONFINITE[op]
    verdict = gradbridge.diagnose(loss_through(construct), start())["a"]
    assert (verdict.status, verdict.cause, verdict.op) == ("nonfinite", cause, op)
    assert blamed(verdict).startswith(f'"{op}":')


def test_a_loss_that_is_all_numpy():
    report = gradbridge.diagnose(lambda p: np.mean(np.asarray(p["a"] * p["b"]) ** 2), start())
    assert [(f.kind, f.parameters) for f in report.findings] == [("left_framework", ("a", "b"))]


def test_a_loss_that_counts():
    report = gradbridge.diagnose(lambda p: jnp.sum(p["a"] > p["b"]), start())
    assert report["a"].cause == "non_differentiable" and report.loss == {"total": 3}


def test_a_summand_read_with_item_is_a_dead_term():
    report = gradbridge.diagnose(lambda p: (p["a"] * p["b"]).sum() + p["a"].sum().item(), start())
    assert [(finding.kind, finding.op) for finding in problems(report)] == [("dead_term", "item")]


def test_tiny_and_huge_gradients_are_finite_and_not_zero():
    report = gradbridge.diagnose(lambda p: 1e-30 * p["a"].sum() + 1e30 * p["b"].sum(), start())
    np.testing.assert_allclose(
        [v.gradient.norm for v in report.parameters], np.sqrt([3e-60, 3e60]), rtol=1e-5
    )


def test_a_cached_function_is_blamed_on_each_call_site():
    def loss(p):
        first = jnp.round(p["a"])
        second = jnp.round(p["b"])
        return jnp.sum(first * second)

    row = gradbridge.connectivity(loss, start())["total"]
    assert (blamed(row["a"]).split()[0], blamed(row["b"]).split()[0]) == ("first", "second")


def test_a_function_that_was_first_traced_in_a_backward_pass():
    clips = with_backward(lambda x, cotangent: jnp.clip(cotangent, -1, 1))
    jax.grad(lambda x: clips(x).sum())(jnp.ones(7))
    report = gradbridge.diagnose(lambda x: jnp.clip(x, 5, 6).sum(), jnp.ones(7))
    assert report["param"].op == "clip" and "jnp.clip(x, 5, 6)" in blamed(report["param"])


def test_a_python_branch_under_jit_is_the_users_error():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        gradbridge.diagnose(jax.jit(lambda p: p["a"].sum() if p["b"][0] > 0 else 0.0), start())


def test_connectivity_runs_nothing():
    calls = []

    def loss(p):
        jax.debug.callback(calls.append, p["a"])
        return p["a"].sum()

    assert gradbridge.connectivity(loss, start())["total"]["b"].cause == "never_read"
    jax.effects_barrier()
    assert calls == []


def test_debug_nans_neither_stops_a_diagnosis_nor_is_lost_by_it():
    root = jax.jit(jnp.sqrt)
    with jax.debug_nans(True):
        assert gradbridge.diagnose(lambda p: jnp.sqrt(-p).sum(), jnp.ones(2))["param"].cause == "forward"
        root(jnp.ones(2))
        with pytest.raises(FloatingPointError):
            root(-jnp.ones(2))


def test_too_long_a_program_is_refused(monkeypatch):
    monkeypatch.setenv("GRADBRIDGE_MAX_OPERATIONS", "10")
    with pytest.raises(gradbridge.GraphTooLargeError):
        gradbridge.diagnose(lambda p: sum([p["a"]] * 20).sum(), start())


def test_eager_fallback_draws_the_same_random_numbers():
    drawn = []

    def loss(params):
        drawn.append((random.random(), np.random.rand()))
        return params["w"].sum() if params["w"][0] > 0 else -params["w"].sum()

    random.seed(0)
    np.random.seed(0)
    assert gradbridge.diagnose(loss, {"w": jnp.ones(2)}).ok
    assert len(drawn) > 1 and set(drawn) == {(random.Random(0).random(), np.random.RandomState(0).rand())}
