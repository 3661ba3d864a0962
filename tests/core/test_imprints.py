"""Dating a zero by an optimizer's moment: the step is right, or there is none."""

import numpy as np
import pytest

from gradbridge.watching.imprints import Imprints


def followed(sizes, decay, seed, fold=0.0):
    """A float32 moment takes in a random gradient of each of these sizes, and `fold` besides."""
    imprints, random, moment = Imprints(), np.random.default_rng(seed), np.zeros(16, np.float32)
    for step, size in enumerate(sizes, 1):
        gradient = size * random.normal(0.3, 1, moment.shape) + fold
        moment = (np.float32(decay) * moment + (1 - decay) * gradient).astype(np.float32)
        imprints.record({"w": float(np.linalg.norm(moment))}, range(step, step + 1), {})
    return imprints


@pytest.mark.parametrize("decay", [0.5, 0.9, 0.99])
def test_a_gradient_that_stops_is_never_given_another_step(decay):
    steps = np.random.default_rng(0).integers(12, 200, 60).tolist()
    onsets = [followed([1] * (step - 1) + [0] * 30, decay, step).onset("w") for step in steps]
    assert all(onset in (step, None) for onset, step in zip(onsets, steps, strict=True))
    assert onsets.count(None) <= len(steps) // 10


@pytest.mark.parametrize("seed", range(10))
def test_a_gradient_that_fades_has_no_step(seed):
    assert followed([1] * 20 + [0.5**n for n in range(60)] + [0] * 20, 0.9, seed).onset("w") is None


@pytest.mark.parametrize("seed", range(10))
def test_nor_has_one_whose_moment_also_holds_the_weight_decay(seed):
    assert followed([1] * 40 + [0] * 150, 0.9, seed, fold=0.05).onset("w") is None


@pytest.mark.parametrize("sizes", [[1] * 300, [1, 0, 0, 0] * 75], ids=["steady", "one step in four"])
def test_a_healthy_gradient_asks_for_no_sample(sizes):
    assert followed(sizes, 0.9, 0).latest_onset == 0


def test_among_many_weights_of_a_loop_chance_neither_asks_for_a_sample_nor_delays_one():
    imprints, random, moments = Imprints(), np.random.default_rng(0), np.ones(200)
    for call in range(103):
        assert imprints.latest_onset == 0
        moments *= random.uniform(0.9, 1.1, len(moments)) if call < 100 else 0.9**8
        imprints.record(dict(enumerate(moments.tolist())), range(8 * call + 1, 8 * call + 9), None)
    assert imprints.latest_onset == 801
