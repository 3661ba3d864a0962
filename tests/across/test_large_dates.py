"""The step of a late fault, where the inputs of a compiled call are too large to keep in memory.

A weight makes them so: it has MiBs of values, which the loss reads through their mean.
"""

import re
import tempfile

import jax
import numpy as np
import optax
import pytest
import tensorflow as tf

import gradbridge
from gradbridge.testing import Training
from gradbridge.watching import schedule
from tests.across.large_trainers import JAX, LOOPS, RATE, SINGLE, TENSORFLOW, UNTELLING
from tests.support import blamed, problems


def on(trainers):
    return pytest.mark.parametrize(("blocks", "train"), trainers.values(), ids=trainers)


def training(blocks, activation, factors, size=schedule.MAX_SAVED_CALL_BYTES):
    """Each batch is new, positive, and multiplied by one of `factors`."""

    def loss(p, x):
        error = blocks.matmul(activation(blocks.matmul(x, p["a"])) + x, p["b"]) - 1.0
        return 0.03 * blocks.sum(error * error) + 1e-6 * blocks.sum(p["wide"] * p["wide"])

    draw = np.random.default_rng(0).uniform
    shapes = {"a": (4, 4), "b": (4, 4), "wide": (size // 4096, 1024)}
    weights = {key: draw(0.4, 0.6, shape).astype(np.float32) for key, shape in shapes.items()}
    return Training(weights, loss, [(f * draw(0.5, 1.5, (8, 4))).astype(np.float32) for f in factors], RATE)


def dying(blocks, step, steps=None):
    return training(blocks, blocks.relu, [1] * (step - 1) + [-1] * ((steps or step + 44) // 4 * 4 - step + 1))


def spoiled(blocks, step, **options):
    return training(
        blocks, blocks.log, [-1 if n == step else 1 for n in range(1, step // 4 * 4 + 9)], **options
    )


def judged(train, run, **options):
    with gradbridge.watch(**options) as watcher:
        weights = train(run)
    return watcher.reports[0], weights


@on(SINGLE)
def test_a_late_zero_has_its_step_and_its_line(blocks, train):
    (finding,) = problems(judged(train, dying(blocks, 63))[0])
    assert (finding.kind, finding.step) == ("zeroed", 63) and "relu" in blamed(finding)


@on(LOOPS)
@pytest.mark.parametrize("step", [61, 62, 64])
def test_a_late_zero_inside_a_loop_has_its_step_and_its_line(blocks, train, step):
    (finding,) = problems(judged(train, dying(blocks, step))[0])
    assert (finding.kind, finding.step) == ("zeroed", step) and "relu" in blamed(finding)


@on(UNTELLING)
def test_a_zero_that_cannot_be_dated_gets_a_range_and_the_way_to_its_step(blocks, train):
    run = dying(blocks, 35, 100)
    (finding,) = problems(judged(train, run)[0])
    if finding.step is None:
        first, last = map(int, re.search(r"one of the steps (\d+) to (\d+)", finding.detail).groups())
        assert first <= 35 <= last
    else:
        assert finding.step == 35


@on(LOOPS)
@pytest.mark.parametrize("step", [3, 33, 34, 36])
def test_a_nan_inside_a_loop_has_its_step_and_its_line(blocks, train, step):
    (finding,) = problems(judged(train, spoiled(blocks, step))[0])
    assert (finding.kind, finding.step) == ("forward", step) and "log" in blamed(finding)


@on(LOOPS)
def test_a_healthy_loop_trains_as_it_does_alone(blocks, train):
    run = training(blocks, blocks.tanh, [1] * 24)
    (report, weights), plain = judged(train, run), train(run)
    assert not report.findings and "could not" not in str(report)
    assert all(np.array_equal(plain[key], weights[key]) for key in plain)
