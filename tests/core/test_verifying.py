"""Judging a rule, on rules written in NumPy."""

import random

import numpy as np
import pytest

from gradbridge.plugin import Application, CustomRule, Location, UnverifiableError
from gradbridge.verifying.judging import judge
from gradbridge.verifying.verifier import MAX_CHECKS, Verifier
from tests.across.planted_rules import rounded


class Rule(Application):
    """Unless it `widens`, it takes only float32, as a rule around a fixed kernel does."""

    def __init__(self, forward, backward, *values, widens=False):
        self.holders = self._forward, self._backward = forward, backward
        self.values = [np.asarray(value, np.float32) for value in values]
        self.widens, self.calls = widens, 0

    def forward(self, values):
        self.calls += 1
        if not self.widens and values[0].dtype != np.float32:
            raise TypeError("float32 only")
        return [np.asarray(self._forward(*values), values[0].dtype)]

    def backward(self, values, upstream):
        self.calls += 1
        found = self._backward(*upstream, *values)
        return found if isinstance(found, tuple) else [found]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def verdicts(*arguments, **options):
    return [(outcome.kind, outcome.words) for outcome in judge(Rule(*arguments, **options))]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def lower_logdet(x):
    return np.log(np.linalg.eigvalsh(x)).sum()


# The forward function, its right rule, and what makes an input of normal values.
RIGHT = {
    "tanh": (np.tanh, lambda g, x: g * (1 - np.tanh(x) ** 2), lambda x: x),
    "saturated": (np.tanh, lambda g, x: g * (1 - np.tanh(x) ** 2), lambda x: 4 * x),
    "relu": (lambda x: np.maximum(x, 0), lambda g, x: g * (x > 0), lambda x: x + 0.5),
    "on the kink": (abs, lambda g, x: g * np.where(x > 0, 1, -1), lambda x: np.maximum(x + 0.5, 0)),
    "sum on the kink": (lambda x: abs(x).sum(), lambda g, x: g * (x >= 0), lambda x: np.maximum(x + 0.5, 0)),
    "hinge": (lambda x: np.maximum(1 - x, 0).mean(), lambda g, x: -g * (x < 1) / x.size, lambda x: x),
    "fast sine": (lambda x: np.sin(200 * x), lambda g, x: 200 * g * np.cos(200 * x), lambda x: x),
    "exponential": (np.exp, lambda g, x: g * np.exp(x), lambda x: 15 * x),
    "pole": (lambda x: 1 / x, lambda g, x: -g / x**2, lambda x: x),
    "logarithm": (np.log, lambda g, x: g / x, lambda x: np.exp(5 * x)),
    "root at zero": (np.sqrt, lambda g, x: g / (2 * np.sqrt(x)), lambda x: np.maximum(x + 0.5, 0)),
    "tiny": (np.sin, lambda g, x: g * np.cos(x), lambda x: 1e-6 * x),
    "zeros": (np.exp, lambda g, x: g * np.exp(x), lambda x: 0 * x),
    "softplus": (lambda x: np.log(1 + np.exp(x)), lambda g, x: g * sigmoid(x), lambda x: 3 * x),
    "threshold": (lambda x: x * (x > 0.3), lambda g, x: g * (x > 0.3), lambda x: x + 1),
    "mean square": (lambda x: (x**2).mean(), lambda g, x: 2 * g * x / x.size, lambda x: x),
    "maximum": (lambda x: x.max(-1), lambda g, x: g[:, None] * (x == x.max(-1, keepdims=True)), lambda x: x),
    "cumulative": (lambda x: x.cumsum(-1), lambda g, x: g[:, ::-1].cumsum(-1)[:, ::-1], lambda x: x),
    "masked softmax": (
        softmax,
        lambda g, x: softmax(x) * (g - (g * softmax(x)).sum(-1, keepdims=True)),
        lambda x: np.where(np.arange(x.shape[-1]) == 2, -np.inf, x),
    ),
    "symmetric": (lower_logdet, lambda g, x: g * np.linalg.inv(x), lambda x: x @ x.T + np.eye(len(x))),
}
# Right rules whose differences may be too noisy to show a small error.
HARSH = {
    "steep": (
        lambda x: sigmoid(1e3 * x),
        lambda g, x: 1e3 * g * sigmoid(1e3 * x) * sigmoid(-1e3 * x),
        lambda x: x,
    ),
    "ripple": (lambda x: x + np.sin(1e3 * x) / 1e3, lambda g, x: g * (1 + np.cos(1e3 * x)), lambda x: x),
    "very fast sine": (lambda x: np.sin(1e5 * x), lambda g, x: 1e5 * g * np.cos(1e5 * x), lambda x: x),
    "cancelling": (lambda x: (1e4 + np.sin(x)) - 1e4, lambda g, x: g * np.cos(x), lambda x: x),
    "offset": (lambda x: 1e6 + (x**2).sum(), lambda g, x: 2 * g * x, lambda x: x),
    "far out": (np.tanh, lambda g, x: g / np.cosh(x) ** 2, lambda x: x + 9),
    "ties": (np.max, lambda g, x: g * (np.arange(x.size) == x.argmax()).reshape(x.shape), np.sign),
    "all on the kink": (lambda x: np.maximum(x, 0), lambda g, x: g * (x > 0), lambda x: 0 * x),
    "norm at zero": (np.linalg.norm, lambda g, x: g * x / (np.linalg.norm(x) + 1e-12), lambda x: 0 * x),
    "half inside": (lambda x: np.sin(x.astype(np.float16)), lambda g, x: g * np.cos(x), lambda x: x),
}
SHAPES = [(1, 4), (6, 5), (40, 100)]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_rule_passes_and_an_error_of_five_percent_is_caught(name):
    forward, backward, prepare = RIGHT[name]
    for seed, shape in enumerate(SHAPES):
        x = prepare(normal(*shape, seed=seed))
        assert verdicts(forward, backward, x) == [("right", "")], shape
        for factor in (0.95, 1.05):
            ((kind, words),) = verdicts(forward, lambda g, x, k=factor: k * backward(g, x), x)
            assert kind == "wrong", shape
            assert "times what it should be" in words


@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("name", HARSH)
def test_no_false_alarm_where_differences_are_hard(name, widens):
    forward, backward, prepare = HARSH[name]
    for seed, shape in enumerate(SHAPES * 3):
        ((kind, words),) = verdicts(forward, backward, prepare(normal(*shape, seed=seed)), widens=widens)
        assert kind != "wrong", (seed, words)


def test_float64_decides_where_float32_cannot():
    arguments = (lambda x: 1e7 + (x**2).sum(), lambda g, x: 2.1 * g * x, normal(5))
    assert verdicts(*arguments)[0][0] == "unverified"
    assert verdicts(*arguments, widens=True) == [("wrong", "is 1.05 times what it should be")]


SQUARE = normal(5, 5).astype(np.float32)


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        (np.sin, lambda g, x: -g * np.cos(x), "has the wrong sign"),
        (np.sin, lambda g, x: -2 * g * np.cos(x), "has the wrong sign, and is 2 times"),
        (np.sin, lambda g, x: np.cos(x), "ignores the upstream gradient"),
        (lambda x: (x**2).sum(), lambda g, x: 2 * x, "ignores the upstream gradient"),
        (np.sin, lambda g, x: None, "is left out"),
        (np.sin, lambda g, x: 0 * g, "is left out"),
        (np.tanh, lambda g, x: g, "is off by"),
        (lambda x: x @ SQUARE, lambda g, x: g @ SQUARE, "is off by"),
        (softmax, lambda g, x: g * softmax(x) * (1 - softmax(x)), "is off by"),
        (lambda x: np.maximum(x, 0), lambda g, x: g, "is off by"),
        (lambda x: np.maximum(x, 0), lambda g, x: g * (g > 0), "is off by"),
        (lambda x: np.maximum(x, 0.1 * x), lambda g, x: g * (x > 0), "is off by"),
        (lambda x: x.clip(-1, 1), lambda g, x: g * (abs(x) > 1), "is off by"),
        (np.round, lambda g, x: -g, "has the wrong sign"),
    ],
)
def test_it_says_how_a_rule_is_off(forward, backward, words):
    ((kind, said),) = verdicts(forward, backward, normal(8, 5))
    assert kind == "wrong"
    assert said.startswith(words)


def quantised(x, levels=127):
    scale = abs(x).max() / levels
    return np.round(x / scale) * scale


@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        (np.round, lambda g, x: g, "straight-through"),
        (np.sign, lambda g, x: g * (abs(x) < 1), "straight-through"),
        (lambda x: x > 1, lambda g, x: g / (1 + 10 * abs(x - 1)) ** 2, "straight-through"),
        (quantised, lambda g, x: g, "straight-through"),
        (lambda x: quantised(x, 3), lambda g, x: g, "straight-through"),
        (lambda x: np.sign(x) * abs(x).mean(), lambda g, x: g, "straight-through"),
        (lambda x: x * (x >= np.median(x)), lambda g, x: g, "straight-through"),
        (lambda x: x == x.max(-1, keepdims=True), lambda g, x: g * softmax(x), "straight-through"),
        (lambda x: x.clip(-1, 1), lambda g, x: g, "straight-through"),
        (lambda x: np.maximum(x, 0.11), lambda g, x: g * ((x >= 0.11) | (g < 0)), "straight-through"),
        (lambda x: x, lambda g, x: -g, "gradient reversal"),
        (lambda x: x, lambda g, x: 0.1 * g, "scales the gradient by 0.1"),
        (lambda x: x, lambda g, x: g.clip(-5, 5), "clipping identity"),
        (lambda x: x, lambda g, x: g / max(1, np.linalg.norm(g)), "clipping identity"),
        (np.exp, lambda g, x: (g * np.exp(x)).clip(-1, 1), "clips its gradient"),
        (lambda x: 1, lambda g, x: g * x, "flat function"),
    ],
)
def test_a_rule_that_differs_on_purpose_is_taken_for_what_it_is(forward, backward, words, widens):
    for shape in SHAPES[1:]:
        ((kind, said),) = verdicts(forward, backward, normal(*shape), widens=widens)
        assert kind == "intended"
        assert words in said


PRODUCTS = [(4, 4, 4), (8, 5, 3), (64, 32, 8), (16, 256, 16)]
# What follows a product, its right rule and a wrong one.
ENDINGS = {
    "scalar": (lambda y: np.cos(y).sum(), lambda g, y: -g * np.sin(y), lambda g, y: -g * y),
    "tanh": (np.tanh, lambda g, y: g * (1 - np.tanh(y) ** 2), lambda g, y: g * (1 - np.tanh(y))),
    "relu": (lambda y: np.maximum(y, 0), lambda g, y: g * (y > 0), lambda g, y: g),
    "softmax": (
        softmax,
        lambda g, y: softmax(y) * (g - (g * softmax(y)).sum(-1, keepdims=True)),
        lambda g, y: softmax(y) * g,
    ),
}


def fused_kinds(ending, rule, bits=10, before=lambda x: x, widens=False):
    """For each size, the verdicts on `ending(before(x) @ w)` in a kernel that rounds its operands."""

    def dot(a, b):
        return rounded(a, bits) @ rounded(b, bits)

    def backward(g, x, w):
        g = rule(g, dot(before(x), w))
        return dot(g, w.T), dot(before(x).T, g)

    for seed, (rows, inner, columns) in enumerate(PRODUCTS):
        x, w = normal(rows, inner, seed=seed), normal(inner, columns, seed=seed + 9) / inner**0.5
        found = verdicts(lambda x, w: ending(dot(before(x), w)), backward, x, w, widens=widens)
        yield {kind for kind, _ in found}


@pytest.mark.parametrize(
    ("name", "bits", "widens"),
    [*((name, 10, False) for name in ENDINGS), ("tanh", 10, True), ("tanh", 7, False), ("relu", 7, False)],
)
def test_rounded_operands_neither_excuse_a_wrong_rule_nor_accuse_a_right_one(name, bits, widens):
    ending, right, wrong = ENDINGS[name]
    assert all(kinds <= {"right", "unverified"} for kinds in fused_kinds(ending, right, bits, widens=widens))
    assert all("wrong" in kinds for kinds in fused_kinds(ending, wrong, bits, widens=widens))


@pytest.mark.parametrize(
    "quantiser",
    [
        np.sign,
        quantised,
        lambda x: quantised(x, 7),
        lambda x: rounded(x, 3),
        lambda x: np.round(x.clip(-1, 1) * 127) / 127,
        lambda x: x * (x > 0.3),
    ],
)
def test_a_quantiser_in_a_kernel_that_rounds_is_still_one(quantiser):
    before = fused_kinds(lambda y: y, lambda g, y: g, before=quantiser)
    for kinds in (*before, *fused_kinds(quantiser, lambda g, y: g)):
        assert "intended" in kinds and "wrong" not in kinds


def test_a_fixed_grid_as_fine_as_tf32_is_a_quantiser():
    found = fused_kinds(lambda y: np.round(y.clip(-1, 1) * 2047) / 2047, lambda g, y: g)
    assert all(kinds == {"intended"} for kinds in found)


def test_a_learned_step_size_belongs_to_its_quantiser():
    def backward(g, x, step):
        return g, (g * (np.round(x / step) - x / step)).sum() / 30

    found = verdicts(lambda x, step: np.round(x / step) * step, backward, normal(20, 9), 0.3)
    assert [kind for kind, _ in found] == ["intended", "intended"]


def test_each_input_has_its_own_verdict_however_small_its_share():
    found = verdicts(
        lambda a, b: a * a + 1e-2 * b, lambda g, a, b: (2 * g * a, 1.05e-2 * g), normal(9), normal(9)
    )
    assert [kind for kind, _ in found] == ["right", "wrong"]


def test_the_number_of_calls_does_not_grow_with_the_inputs():
    def calls(count, size):
        rule = Rule(lambda *xs: np.sin(sum(xs)), lambda g, *xs: (-g,) * count, *0.1 * normal(count, size))
        judge(rule)
        return rule.calls

    assert calls(1, 40_000) <= calls(1, 40) + 5
    assert calls(40, 5) <= 8 * calls(1, 40) + 50


COUNT, LOG = 0, []


def test_python_state_and_output_stay_as_they_were(capsys):
    class Meter:
        calls = 0

    generator, buffer, last = np.random.default_rng(0), np.zeros(3), None

    def forward(x):
        global COUNT
        nonlocal last
        COUNT, last = COUNT + 1, x
        Meter.calls += 1
        LOG.append((generator.random(), random.random(), np.random.rand()))
        buffer[:] = x
        print("called")
        return np.sin(x)

    states = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    assert verdicts(forward, lambda g, x: g * np.cos(x), normal(3)) == [("right", "")]
    assert (COUNT, LOG, Meter.calls, last, buffer.any()) == (0, [], 0, None, False)
    assert generator.random() == np.random.default_rng(0).random()
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
    assert not capsys.readouterr().out


def test_a_running_maximum_gives_no_verdict():
    seen = {"peak": 0}

    def forward(x):
        seen["peak"] = max(seen["peak"], abs(x).max())
        return x / seen["peak"]

    with pytest.raises(UnverifiableError, match="keeps state"):
        verdicts(forward, lambda g, x: g / seen["peak"], normal(9))
    assert seen == {"peak": 0}


def test_a_rule_in_a_hundred_layers_is_checked_a_few_times_and_found_once():
    verifier, made = Verifier(True), []

    def application():
        made.append(Rule(np.sin, lambda g, x: g * np.cos(x) * (1 if len(made) < 3 else 2), normal(4)))
        return made[-1]

    found = []
    for step in (1, 2, 3):
        for line in range(100):
            verifier.offer(
                CustomRule("Sine", Location("a.py", 1), Location("b.py", line), ("x",)), application
            )
        found += verifier.settle(step)
    assert [(finding.kind, finding.step) for finding in found] == [("wrong_gradient", 1)]
    assert len(made) <= MAX_CHECKS
