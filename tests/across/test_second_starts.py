"""Runs that go on after their weights have turned NaN: from a checkpoint, or with another model."""

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import gradbridge
from gradbridge.watching import compiled
from tests.backends.jax.blocks import BLOCKS as JAX
from tests.backends.tensorflow.blocks import BLOCKS as TENSORFLOW
from tests.backends.torch.blocks import BLOCKS as TORCH
from tests.support import blamed, problems


def loss_of(blocks, w, x):
    error = blocks.matmul(blocks.log(x), w) - 1.0
    return 0.01 * blocks.sum(error * error)


def in_torch():
    def train(start, batches, rate):
        w = torch.nn.Parameter(torch.tensor(start))
        optimizer = torch.optim.SGD([w], rate)
        for x in batches:
            optimizer.zero_grad()
            loss_of(TORCH, w, torch.tensor(x)).backward()
            optimizer.step()
        return w.detach().numpy().copy()

    return train


def in_jax(wrap):
    step = wrap(lambda w, x, rate: w - rate * jax.grad(lambda w: loss_of(JAX, w, x))(w))

    def train(start, batches, rate):
        w = jax.numpy.array(start)
        for x in batches:
            w = step(w, x, rate)
        return np.array(w)

    return train


def in_tensorflow():
    w = tf.Variable(tf.zeros((8, 8)), name="w")

    @tf.function
    def step(x, rate):
        with tf.GradientTape() as tape:
            loss = loss_of(TENSORFLOW, w, x)
        w.assign_sub(rate * tape.gradient(loss, w))

    def train(start, batches, rate):
        w.assign(start)
        for x in batches:
            step(x, tf.constant(rate))
        return w.numpy()

    return train


ROUTES = {"jitted": lambda: in_jax(jax.jit), "eager JAX": lambda: in_jax(lambda f: f), "TF": in_tensorflow}
RANDOM = np.random.default_rng(0)
FIRST, SECOND = RANDOM.normal(0, 1, (2, 8, 8)).astype(np.float32)
GOOD = list(RANDOM.uniform(0.5, 3, (20, 8, 8)).astype(np.float32))
BAD = [*GOOD[:4], -GOOD[4], *GOOD[5:]]


def judged(make, program):
    with gradbridge.watch(steps=5) as watcher:
        program(make())
    return watcher.reports[0]


@pytest.mark.parametrize("make", [*ROUTES.values(), in_torch], ids=[*ROUTES, "PyTorch"])
def test_a_model_that_is_left_with_nan_stands_though_the_next_one_trains(make):
    report = judged(make, lambda train: (train(FIRST, BAD, 0.1), train(SECOND, GOOD, 0.1)))
    (finding,) = problems(report)
    assert (finding.kind, finding.step) == ("forward", 5) and "log" in blamed(finding)
    assert "never restored, though the run went on after step 20" in finding.detail


@pytest.mark.parametrize("make", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("steps_after", [1, 20])
def test_going_back_to_a_checkpoint_makes_it_a_note(make, steps_after):
    def program(train):
        checkpoint = train(FIRST, GOOD, 0.1)
        train(checkpoint, BAD, 0.1)
        train(checkpoint, GOOD[:steps_after], 0.1)

    (finding,) = judged(make, program).findings
    assert (finding.severity, finding.step) == ("note", 25) and "were replaced" in finding.detail


def test_also_shortly_before_the_end_of_a_run_that_is_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(compiled, "MAX_HELD_BYTES", 0)

    def program(train):
        checkpoint = train(FIRST, GOOD * 3, 0.1)
        train(checkpoint, BAD, 0.1)
        train(checkpoint, GOOD[:3], 0.1)

    assert [(each.severity, each.step) for each in judged(in_tensorflow, program).findings] == [("note", 65)]


@pytest.mark.parametrize("make", ROUTES.values(), ids=ROUTES)
def test_so_does_a_search_that_tries_too_large_a_rate(make):
    report = judged(make, lambda train: (train(FIRST, GOOD, 1e4), train(SECOND, GOOD, 0.1)))
    assert [each.severity for each in report.findings] == ["note"]


def test_models_that_take_turns_under_one_name_raise_no_alarm():
    def program(train):
        models = [FIRST, SECOND]
        for batch in GOOD:
            models = [train(each, [batch], 0.1) for each in models]

    assert not judged(ROUTES["jitted"], program).findings


@pytest.mark.parametrize("make", [ROUTES["jitted"], in_torch], ids=["jitted", "PyTorch"])
def test_a_second_model_with_nan_does_not_withdraw_the_first(make):
    report = judged(make, lambda train: (train(FIRST, BAD, 0.1), train(SECOND, BAD, 0.1)))
    assert min(finding.step for finding in problems(report)) == 5
