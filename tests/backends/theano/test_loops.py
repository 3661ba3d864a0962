"""scan and OpFromGraph."""

import numpy as np
import pytest

import gradbridge
from tests.backends.theano.helpers import Double, assert_matches_grad, real_gradients, shared, verdicts
from tests.backends.theano.installed import OpFromGraph, gradient, library, stream, tt, until
from tests.support import blamed

XS = np.linspace(-1, 1, 15).reshape(5, 3)


def scan(*args, **options):
    return library.scan(*args, **options)[0]


def taps(w, start):
    initial = {"initial": tt.stack([start, 2 * start, 3 * start]), "taps": [-3, -1]}
    sequence = {"input": tt.constant(XS), "taps": [-1, 1]}
    return scan(lambda x0, x1, h3, h1: tt.tanh(w * h1 + x0 * h3 + x1), sequence, initial)


def nested(w, start):
    def outer(h):
        return scan(lambda x, inner: tt.sin(w * inner + x), tt.constant(XS), h)[-1]

    return scan(outer, outputs_info=start, n_steps=2)


def several_outputs(w, start):
    mapped, states = scan(lambda x, h: (x * h, tt.sin(w * h)), tt.constant(XS), [None, start])
    return mapped + states


def second_order(w, start):
    states = scan(lambda x, h: tt.sin(w * h + x), tt.constant(XS), start)
    return library.grad(tt.sum(states**2), w)


LOOPS = {
    "taps": taps,
    "nested": nested,
    "several_outputs": several_outputs,
    "second_order": second_order,
    "backwards": lambda w, h: scan(lambda x, h: tt.sin(w * h + x), tt.constant(XS), h, go_backwards=True),
    "map": lambda w, h: scan(lambda x, scale: x * scale, w, non_sequences=h),
    "until": lambda w, h: scan(lambda h: (h * (1 + w), until(h.sum() > 20)), outputs_info=h, n_steps=50)[-1],
}


@pytest.mark.parametrize("name", LOOPS)
def test_loop_has_the_real_gradients(name):
    w, start = shared("w", 3), shared("start", 3)
    loss = tt.sum(tt.sin(LOOPS[name](w, start)))
    report = assert_matches_grad(loss, [w, start])
    assert report.loss["total"] == pytest.approx(loss.eval())


@pytest.mark.parametrize("name", ["taps", "nested", "several_outputs", "map"])
def test_nan_is_traced_through_a_loop(name):
    w, start = shared("w", 3), shared("start", 3)
    poisoned = tt.sqrt(-start)
    report = gradbridge.diagnose(tt.sum(LOOPS[name](w, poisoned)), [w, start], feed={})
    assert verdicts(report) == {"w": "nonfinite/forward", "start": "nonfinite/forward"}
    assert blamed(report["w"]) == "poisoned = tt.sqrt(-start)"


def test_initial_state_that_every_step_cuts():
    w, start = shared("w", 3), shared("start", 3)

    def step(x, h):
        held = gradient.disconnected_grad(h)
        return tt.tanh(w * held + x)

    states, _ = library.scan(step, tt.constant(XS), start)
    report = gradbridge.diagnose(states.sum(), [w, start], feed={})
    assert verdicts(report) == {"w": "ok", "start": "blocked/stop_gradient"}
    assert blamed(report["start"]) == "held = gradient.disconnected_grad(h)"
    assert not real_gradients(states.sum(), [start])[0].any()


def test_parameter_that_feeds_only_an_unread_output():
    w, extra = shared("w", 3), shared("extra", 3)
    states, _ = scan(
        lambda x, h: (tt.tanh(w * h + x), extra * h), tt.constant(XS), [tt.ones(3, "float64"), None]
    )
    assert verdicts(gradbridge.diagnose(states.sum(), [w, extra])) == {"w": "ok", "extra": "unused/discarded"}


def test_parameter_that_reaches_the_loss_through_another_state():
    w, start = shared("w", 3), tt.ones(3, "float64")
    first, _ = scan(lambda a, b: (tt.sin(a + b), w * b), outputs_info=[start, start], n_steps=3)
    assert_matches_grad(first[-1].sum(), [w])


def test_zero_and_nan_are_placed_inside_the_step():
    def loss(params):
        def step(x, h):
            gate = tt.clip(10 * params["gate"] + h, 0, 1)
            length = tt.sqrt(params["scale"] * x**2)
            return gate + length

        return scan(step, tt.constant(XS - XS[2, 1]), tt.zeros(3, "float64"))[-1].sum()

    report = gradbridge.diagnose(loss, {"gate": shared("gate", 3), "scale": shared("scale", 3)})
    assert verdicts(report) == {"gate": "zero/zeroed", "scale": "nonfinite/backward"}
    assert blamed(report["gate"]).startswith("gate = ") and blamed(report["scale"]).startswith("length = ")


def test_truncated_gradient_does_not_reach_the_initial_state():
    w, start = shared("w", 3), shared("start", 3)
    states = scan(lambda x, h: tt.tanh(w * h + x), tt.constant(XS), start, truncate_gradient=2)
    report = gradbridge.diagnose(states[-1].sum(), [w, start], feed={})
    real = real_gradients(states[-1].sum(), [w, start])
    assert report["w"].gradient.norm == pytest.approx(np.linalg.norm(real[0]))
    assert report["start"].status == "zero" and not real[1].any()
    assert "library.scan(" in blamed(report["start"])


@pytest.mark.parametrize("feed", [None, {}])
def test_missing_rule_inside_a_step(feed):
    w, out = shared("w", 3), shared("out", 3)
    states = scan(lambda x, h: Double()(w * h + x), tt.constant(XS), tt.ones(3, "float64"))
    report = gradbridge.diagnose(tt.sum(states * out), [w, out], feed=feed)
    assert verdicts(report) == {"w": "blocked/no_gradient_rule", "out": "ok"} and report["w"].op == "Double"


def test_noise_inside_a_step():
    w, noise = shared("w", 3), stream()
    states = scan(lambda h: tt.tanh(w * h) + noise.normal(size=(3,)), outputs_info=w, n_steps=3)
    assert_matches_grad(states.sum(), [w])


def test_cut_inside_op_from_graph():
    def loss(params):
        a, b = tt.dvector(), tt.dvector()
        coarse = tt.floor(a)
        return OpFromGraph([a, b], [coarse * b])(params["a"], params["b"]).sum()

    params = {name: shared(name, 3) for name in ("a", "b")}
    report = gradbridge.diagnose(loss, params)
    assert verdicts(report) == {"a": "blocked/non_differentiable", "b": "ok"}
    assert blamed(report["a"]) == "coarse = tt.floor(a)"


def test_two_uses_of_one_op_from_graph_stay_apart():
    a, b, x = shared("a", 3), shared("b", 3), tt.dvector()
    square = OpFromGraph([x], [x**2])
    loss = tt.sum(square(a) * gradient.zero_grad(square(b)))
    assert verdicts(gradbridge.diagnose(loss, [a, b], feed={})) == {"a": "ok", "b": "blocked/stop_gradient"}


def test_override_of_op_from_graph_decides():
    w, x = shared("w", 3), tt.dvector()
    through = OpFromGraph([x], [tt.floor(x)], lop_overrides=lambda inputs, outputs, grads: [1.0 * grads[0]])
    assert_matches_grad(tt.sum(tt.sin(through(w))), [w])
    shut = OpFromGraph([x], [2 * x], lop_overrides=lambda inputs, outputs, grads: [inputs[0].zeros_like()])
    assert verdicts(gradbridge.diagnose(shut(w).sum(), [w])) == {"w": "blocked/stop_gradient"}


def test_evaluating_leaves_no_compiled_function_in_the_ops():
    w, x = shared("w", 3), tt.dvector()
    wrapped = OpFromGraph([x], [tt.log(-x)])(w)
    states = scan(lambda value: 2 * value, wrapped)
    assert gradbridge.diagnose(states.sum(), [w], feed={}).loss["total"] != 0
    for op in (wrapped.owner.op, states.owner.op):
        assert vars(op).get("fn") is None and vars(op).get("_fn") is None
