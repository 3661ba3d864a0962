"""Ops with a hand-written gradient: how they are found and called. tests/core judges their arithmetic."""

import inspect

import numpy as np
import pytest

import gradbridge
from tests.across.planted_rules import SEEDS, check_planted_errors, passes, wrong
from tests.backends.theano.blocks import BLOCKS
from tests.backends.theano.installed import NAME, Op, OpFromGraph, gradient, library, tt

DATA = np.random.default_rng(0).normal(size=(3, 5))


class Sine(Op):
    itypes, otypes = [tt.dvector, tt.dvector], [tt.dvector]

    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def perform(self, node, inputs, outputs):
        self.calls += 1
        outputs[0][0] = np.sin(inputs[0] + inputs[1])

    def grad(self, inputs, upstream):
        return [self.factor * upstream[0] * tt.cos(inputs[0] + inputs[1]), inputs[1].zeros_like()]


def verified(apply, verify=True):
    w, x = library.shared(DATA[0], name="w"), tt.dvector("x")
    return gradbridge.diagnose((apply(w, x) ** 2).sum(), [w], feed={x: DATA[1]}, verify=verify)


def test_a_wrong_rule_names_its_line_and_its_input():
    (finding,) = verified(Sine(-1)).findings
    assert finding.location.text == "def grad(self, inputs, upstream):"
    assert "'w' has the wrong sign" in finding.detail
    assert "'x'" not in finding.detail


def test_verifying_leaves_the_op_as_it_was():
    counted, checked = Sine(1), Sine(1)
    assert "1 hand-written gradient rule went unverified (Sine)" in str(verified(counted, False).caveats)
    assert passes(verified(checked))
    assert checked.calls == counted.calls


def test_an_input_may_be_left_out_only_if_a_parameter_is_not_behind_it():
    assert passes(verified(lambda w, x: Sine(1)(w, tt.floor(w))))
    assert "is left out" in wrong(verified(lambda w, x: Sine(1)(w, 2 * w)))[0].detail


def test_a_rule_that_the_loss_does_not_pass_through_is_left_alone():
    assert not wrong(verified(lambda w, x: w + gradient.disconnected_grad(Sine(-1)(w, x))))


@pytest.mark.parametrize("factor", [1, 1.05])
def test_a_rule_inside_a_scan(factor):
    op = Sine(factor)
    report = verified(lambda w, x: library.scan(lambda h: op(h * w, x), outputs_info=x, n_steps=3)[0])
    assert passes(report) if factor == 1 else wrong(report)


@pytest.mark.parametrize("factor", [1, 1.05])
@pytest.mark.skipif(NAME == "theano", reason="Theano-PyMC forgets the function once it has used it")
def test_an_override_of_an_op_from_graph(factor):
    def rule(inputs, outputs, upstream):
        return [factor * upstream[0] * tt.cos(inputs[0])]

    angle = tt.dvector()
    option = (
        "pullback" if "pullback" in inspect.signature(OpFromGraph.__init__).parameters else "lop_overrides"
    )
    op = OpFromGraph([angle], [tt.sin(angle)], **{option: rule})
    report = verified(lambda w, x: op(w + x))
    assert passes(report) if factor == 1 else wrong(report)[0].location.function == "rule"


def test_without_data_it_could_not_be_verified():
    w = library.shared(DATA[0])
    report = gradbridge.diagnose(Sine(-1)(w, tt.dvector()).sum(), [w], verify=True)
    assert "could not be verified" in str(report.caveats)


@pytest.mark.parametrize("seed", SEEDS)
def test_planted_errors_are_found_and_the_originals_pass(seed):
    check_planted_errors(BLOCKS, seed)
