import math

import numpy as np
import pytest

from gradbridge.plugin import Health, exact_norm, isolate_failures
from tests.core.sketches import Sketch, healthy, summary

FINE, ZERO, NAN = Health.FINE, Health.ZERO, Health.NAN


def chain(*ops):
    """w -> the operations, on lines 1, 2, ... -> the loss."""
    s = Sketch("w")
    nodes = [s.nodes[0]]
    for line, op in enumerate(ops, 1):
        nodes.append(s.op(op, line, nodes[-1]))
    return s.ends(nodes[-1]), nodes


def test_a_zero_is_blamed_where_the_gradient_dies():
    s, (w, linear, relu, loss) = chain("linear", "relu", "square")
    s.measures(w=0.0).flows({}, {w: ZERO, linear: ZERO, relu: FINE, loss: FINE})
    assert summary(s.report()) == [("warning", "zeroed", 2, ("w",))]


def test_parts_that_cancel_are_blamed_where_they_meet():
    s = Sketch("w")
    (w,) = s.nodes
    difference = s.op("sub", 1, w, w)
    s.ends(difference).measures(w=0.0).flows({}, {w: ZERO, difference: FINE}, {(difference, w): FINE})
    assert s.report()["w"].location.line == 1


@pytest.mark.parametrize(("input_value", "severity"), [(FINE, "note"), (ZERO, "warning")])
def test_a_zero_parameter_that_learns_excuses_a_zero_unless_the_data_is_zero_too(input_value, severity):
    s = Sketch("down", "up")
    down, up = s.nodes
    data, transposed = s.graph.add("input", role="input"), s.op("transpose", 1, up)
    product = s.op("matmul", 2, data, down, transposed)
    s.ends(product).measures(down=0.0, up=1.0)
    s.flows({up: ZERO, transposed: ZERO, data: input_value}, {product: FINE, down: ZERO})
    assert summary(s.report()) == [(severity, "zeroed", 2, ("down",))]


def test_a_singular_derivative_is_backward():
    s, (w, linear, root, loss) = chain("linear", "sqrt", "square")
    s.measures(w=math.inf).flows({}, {w: NAN, linear: Health.POSITIVE_INF, root: FINE, loss: FINE})
    assert summary(s.report()) == [("error", "backward", 2, ("w",))]


def test_a_nan_is_traced_to_the_overflow_that_caused_it():
    s, (w, power, ratio, loss) = chain("exp", "ratio", "square")
    values = {power: Health.POSITIVE_INF, ratio: NAN, loss: NAN}
    s.measures(loss=math.nan, w=math.nan).flows(values, {w: NAN, power: NAN, ratio: NAN, loss: FINE})
    assert summary(s.report()) == [("error", "forward", 1, ("w",))]


def test_a_deliberate_mask_is_no_origin():
    s = Sketch("w")
    (w,), fill = s.nodes, s.op("constant", 1)
    masked = s.op("masked_fill", 2, w, fill)
    softmax = s.op("softmax", 3, masked)
    values = {fill: Health.NEGATIVE_INF, masked: Health.NEGATIVE_INF, softmax: NAN}
    s.ends(softmax).measures(w=math.nan).flows(values, {w: NAN, masked: NAN, softmax: FINE})
    assert summary(s.report()) == [("error", "forward", 3, ("w",))]


def test_bad_data_is_blamed_where_it_is_first_read():
    s = Sketch("w")
    (w,), data = s.nodes, s.graph.add("input", role="input")
    linear = s.op("linear", 4, data, w)
    s.ends(linear).measures(w=math.nan).flows({data: NAN, linear: NAN}, {w: NAN, linear: FINE})
    (finding,) = s.report().findings
    assert finding.location.line == 4 and "An input already holds NaN" in finding.detail


def test_a_fresh_nan_is_blamed_before_a_weight_that_an_earlier_step_made_nan():
    s = Sketch("w")
    (w,), log = s.nodes, s.op("log", 1, s.graph.add("input", role="input"))
    linear = s.op("linear", 2, w, log)
    s.ends(linear).measures(w=math.nan).flows({w: NAN, log: NAN, linear: NAN}, {w: NAN, linear: FINE})
    assert s.report()["w"].location.line == 1


def test_without_a_flow_the_place_is_called_unknown():
    report = healthy("a", "b").measures(a=0.0, b=math.nan).report()
    assert [(v.status, v.location) for v in report.parameters] == [("zero", None), ("nonfinite", None)]
    assert str(report).count("location unknown") == 2


@pytest.mark.parametrize(
    ("values", "health"),
    [
        ([0, 0], ZERO),
        ([], FINE),
        ([1, np.nan], NAN),
        ([-np.inf, np.inf], Health.INF),
        ([1j], FINE),
        (True, FINE),
    ],
)
def test_health(values, health):
    assert Health.of(values) == health


@pytest.mark.parametrize("scale", [1e-30, 1e20, 1e-200, 1e200])
def test_the_exact_norm_neither_underflows_nor_overflows(scale):
    assert exact_norm(np.array([3.0, 4.0]) * scale) / scale == pytest.approx(5)


def test_one_failure_costs_no_other_parameter_its_gradient():
    def measure(names):
        if "c" in names:
            raise ValueError("no rule")
        return dict.fromkeys(names, 1)

    assert isolate_failures("abcde", measure, str) == {"a": 1, "b": 1, "c": "no rule", "d": 1, "e": 1}
