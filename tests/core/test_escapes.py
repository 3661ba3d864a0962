import itertools
import random

import numpy as np
import pytest

import gradbridge
from gradbridge.diagnosis.escapes import GENTLE, STRENGTHS, nudged
from tests.core.sketches import Sketch, at, summary


def diagnose(combine, escaping=("scale", "probe"), gradient=lambda *values: 1.0):
    """`head` feeds the loss, and each name in `escaping` leaves as a float on a line of its own."""
    names = list(dict.fromkeys(["head", *escaping]))

    def loss(start):
        s = Sketch(*names)
        numbers = [
            s.graph.escape(s.graph.parameters[name], "item", at(line))
            for line, name in enumerate(escaping, 1)
        ]
        values = [start.nudge(number, 2.5) for number in numbers]
        return s.ends(s.op("tanh", 99, s.nodes[0])).measures(combine(*values), head=gradient(*values))

    return gradbridge.diagnose(loss, Sketch(*names))


@pytest.mark.parametrize("use", [float, int, lambda value: float(value > 3), lambda value: float(value < 1)])
def test_only_the_value_that_matters_is_blamed(use):
    report = diagnose(lambda scale, probe: use(scale), gradient=lambda scale, probe: 1.0 + use(scale))
    assert summary(report) == [
        ("error", "left_framework", 1, ("scale",)),
        ("warning", "discarded", 2, ("probe",)),
    ]
    assert not report.findings[0].likely


def test_logging_costs_one_more_run_and_no_finding():
    calls = []
    assert diagnose(lambda *logged: calls.append(logged) or 1.0, ["head"] * 5).findings == ()
    assert len(calls) == 2


def test_a_summand_that_went_through_python_is_a_dead_term():
    assert summary(diagnose(lambda penalty: 1.0 + penalty, ["head"])) == [
        ("error", "dead_term", 1, ("head",))
    ]


def test_a_factor_that_went_through_python_is_a_note():
    report = diagnose(lambda factor: factor, ["head"], gradient=lambda factor: factor)
    assert summary(report) == [("note", "partial_cut", 1, ("head",))]


def test_a_loss_that_never_repeats_leaves_the_cause_likely():
    counter = itertools.count()
    (finding,) = diagnose(lambda scale: float(next(counter)), ["scale"]).findings
    assert finding.likely and "likely" in finding.message


def jitter(seed, size, share):
    """Multiplies by 1 and a few times `size`, in a `share` of the calls. No rerun repeats its draws."""
    draws = random.Random(seed)
    return lambda value: float(
        np.float32(value * (1 + size * draws.choice([-2, -1, 1, 2]) * (draws.random() < share)))
    )


@pytest.mark.parametrize(("size", "share"), [(1e-7, 0.2), (1e-7, 1), (1e-6, 0.8), (1e-4, 0.5), (1e-4, 1)])
def test_noise_in_the_last_bits_changes_no_verdict(size, share):
    for seed in range(20):
        noisy = jitter(seed, size, share)

        def kinds(combine, escaping, gradient=lambda value: 1.0, noisy=noisy):
            report = diagnose(lambda v: noisy(combine(v)), [escaping], lambda v: noisy(gradient(v)))
            return [finding.kind for finding in report.findings]

        assert kinds(lambda logged: 1.1, "head") == []
        assert kinds(lambda logged: 1.1, "probe") == ["discarded"]
        assert kinds(lambda penalty: 1.1 + 0.01 * penalty, "head") == ["dead_term"]
        assert kinds(lambda factor: 1.1 + 1e-3 * factor, "head", lambda f: 1 + 1e-3 * f) == ["partial_cut"]


def test_a_summand_as_small_as_the_noise_is_a_dead_term():
    noise = itertools.cycle([0, 2, -1, 1, -2])
    report = diagnose(lambda penalty: float(np.float32(3e5 + penalty + next(noise) / 8)), ["head"])
    assert summary(report) == [("error", "dead_term", 1, ("head",))]


def test_logging_costs_two_more_runs_where_the_loss_is_noisy():
    calls = itertools.count()
    assert diagnose(lambda logged: float(np.float32(1.1 + 2e-7 * next(calls))), ["head"]).findings == ()
    assert next(calls) == 3


def test_random_draws_repeat_between_runs_and_are_undone():
    random.seed(1)
    np.random.seed(1)
    report = diagnose(lambda probe: random.random() + np.random.rand(), ["probe"])
    assert report["probe"].cause == "discarded"
    assert (random.random(), np.random.rand()) == (random.Random(1).random(), np.random.RandomState(1).rand())


def test_a_guard_that_trips_on_a_made_up_value_does_not_reach_the_user():
    def guarded(probe):
        if probe > 5:
            raise SystemExit("diverged")
        return 1.0

    assert diagnose(guarded, ["probe"])["probe"].cause == "discarded"


@pytest.mark.parametrize(
    "value", [0.0, 3, True, 1j, [[1.0], [2.0, 3.0]], np.float32(2), np.arange(4, dtype=np.uint8)]
)
def test_a_nudge_keeps_the_type_and_changes_the_value(value):
    changed = nudged(value, STRENGTHS[-1])
    assert type(changed) is type(value) and repr(changed) != repr(value)
    assert getattr(changed, "dtype", None) == getattr(value, "dtype", None)


def test_a_gentle_nudge_leaves_branches_alone_and_survives_standardising():
    assert nudged(True, GENTLE) is True
    values = np.arange(1.0, 6.0)
    assert np.corrcoef(values, nudged(values, GENTLE))[0, 1] < 1 - 1e-6
