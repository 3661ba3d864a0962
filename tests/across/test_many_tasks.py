"""Each batch trains one of several heads, so the samples of a compiled run may never meet its gradient."""

import numpy as np
import optax
import pytest

import gradbridge
from gradbridge.testing import Training
from tests.across.large_trainers import RATE, with_keras, with_optax
from tests.support import problems, slow_but

HEADS, STEPS = 8, 900
ROUTES = {
    "jit": with_optax(optax.adamw(RATE)),
    "one scan": with_optax(optax.adamw(RATE), steps=STEPS),
    "Keras": with_keras("AdamW"),
    "Keras, 5 steps a call": with_keras("AdamW", steps=5),
}


def report_on(blocks, train, tasks):
    """Each batch is zero but for the column of its task."""

    def loss(p, x):
        error = sum(
            blocks.matmul(x, np.eye(HEADS, dtype=np.float32)[:, [n]]) * p[f"h{n}"] for n in range(HEADS)
        )
        return blocks.sum((error - 1.0) * (error - 1.0))

    draw = np.random.default_rng(0).uniform
    weights = {f"h{n}": draw(-0.5, 0.5, 16).astype(np.float32) for n in range(HEADS)}
    batches = [(draw(0.5, 1.5, (8, 1)) * np.eye(HEADS)[task]).astype(np.float32) for task in tasks]
    with gradbridge.watch() as watcher:
        train(Training(weights, loss, batches, RATE))
    return watcher.reports[0]


@pytest.mark.parametrize(("blocks", "train"), slow_but(ROUTES, "one scan"))
def test_heads_that_take_their_turns_at_random_are_healthy(blocks, train):
    assert not report_on(blocks, train, np.random.default_rng(1).integers(0, HEADS, STEPS)).findings


@pytest.mark.parametrize(("blocks", "train"), slow_but(ROUTES, "one scan"))
def test_a_head_that_never_has_a_turn_is_not_hidden_by_its_weight_decay(blocks, train):
    (finding,) = problems(report_on(blocks, train, np.random.default_rng(1).integers(1, HEADS, STEPS)))
    assert finding.kind == "zeroed" and [name[-2:] for name in finding.parameters] == ["h0"]
