"""The step of a late fault, where the inputs of a compiled call are too large to keep in memory."""

import re
import tempfile
from dataclasses import replace

import jax
import numpy as np
import pytest
import tensorflow as tf

import gradbridge
from gradbridge.watching import schedule
from tests.across.large_trainers import LOOPS, SINGLE, UNTELLING, training
from tests.support import blamed, problems, slow_but


def on(trainers, *everyday):
    return pytest.mark.parametrize(("blocks", "train"), slow_but(trainers, *everyday))


def dying(blocks, step, steps=None, **options):
    return training(
        blocks, blocks.relu, [1] * (step - 1) + [-1] * ((steps or step + 44) // 4 * 4 - step + 1), **options
    )


def spoiled(blocks, step, **options):
    return training(
        blocks, blocks.log, [-1 if n == step else 1 for n in range(1, step // 4 * 4 + 9)], **options
    )


def possible_steps(finding):
    first, last = map(int, re.search(r"one of the steps (\d+) to (\d+)", finding.detail).groups())
    return range(first, last + 1)


def judged(train, run, **options):
    with gradbridge.watch(**options) as watcher:
        weights = train(run)
    return watcher.reports[0], weights


@on(SINGLE, "Optax, clipped AdamW on a schedule", "TensorFlow, momentum by hand", "PyTensor, Adam")
def test_a_late_zero_has_its_step_and_its_line(blocks, train, capfd):
    (finding,) = problems(judged(train, dying(blocks, 63))[0])
    assert (finding.kind, finding.step) == ("zeroed", 63) and "relu" in blamed(finding)
    assert "deleted or donated" not in capfd.readouterr().err


def test_so_it_has_where_only_the_last_few_calls_fit_into_memory():
    blocks, train = SINGLE["Optax, RMSprop without donation"]
    (finding,) = problems(judged(train, dying(blocks, 63, size=schedule.MAX_HELD_BYTES // 3))[0])
    assert (finding.kind, finding.step) == ("zeroed", 63)


@on(LOOPS, "a donating scan")
@pytest.mark.parametrize("step", [61, 62, 64])
def test_a_late_zero_inside_a_loop_has_its_step_and_its_line(blocks, train, step):
    (finding,) = problems(judged(train, dying(blocks, step))[0])
    assert (finding.kind, finding.step) == ("zeroed", step) and "relu" in blamed(finding)


@on(LOOPS, "a donating scan")
@pytest.mark.parametrize("size", [4096, schedule.MAX_HELD_BYTES])
def test_a_pause_before_it_is_not_taken_for_its_onset(blocks, train, size):
    factors = [1 if step < 63 and step % 3 else -1 for step in range(1, 201)]
    report, _ = judged(train, training(blocks, blocks.relu, factors, size))
    (finding,) = [each for each in report.findings if each.kind == "zeroed"]
    # This SGD's moment holds only a call's last step, so the pause in step 60 looks like the onset.
    if size > 4096 and train is LOOPS["Keras 2, four steps a call under XLA"][1]:
        assert 63 in possible_steps(finding)
    else:
        assert finding.step == 63


@on(UNTELLING, "Optax, accumulating")
@pytest.mark.parametrize("step", [34, 35])
def test_a_zero_that_the_optimizer_hides_gets_the_steps_between_which_it_began(blocks, train, step):
    (finding,) = problems(judged(train, dying(blocks, step, 100))[0])
    assert finding.step is None and step in possible_steps(finding) and "relu" in blamed(finding)


@on(LOOPS, "a donating scan", "Keras, four steps a call")
@pytest.mark.parametrize("step", [3, 33, 34, 36])
def test_a_nan_inside_a_loop_has_its_step_and_its_line(blocks, train, step):
    (finding,) = problems(judged(train, spoiled(blocks, step))[0])
    assert (finding.kind, finding.step) == ("forward", step) and "log" in blamed(finding)


@on(LOOPS, "a donating scan", "Keras, four steps a call")
def test_a_healthy_loop_trains_as_it_does_alone(blocks, train):
    run = training(blocks, blocks.tanh, [1] * 24)
    (report, weights), plain = judged(train, run), train(run)
    assert not report.findings and "could not" not in str(report)
    assert all(np.array_equal(plain[key], weights[key]) for key in plain)


@on({name: LOOPS[name] for name in ("a donating scan", "Keras, four steps a call")}, "a donating scan")
@pytest.mark.swallows("FileNotFoundError")
def test_without_a_temporary_folder_a_loop_is_dated_by_the_command_in_the_hint(
    blocks, train, monkeypatch, tmp_path
):
    run = spoiled(blocks, 34, size=schedule.MAX_SAVED_BYTES // 2)
    with gradbridge.watch() as watcher, monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
        train(run)
    (finding,) = problems(watcher.reports[0])
    assert (finding.step, finding.location) == (None, None) and "steps 33 to 36" in str(watcher.reports[0])
    assert "could not be examined" not in str(watcher.reports[0])
    asked = int(re.search(r"trace_at=(\d+)", finding.hint)[1])
    (finding,) = problems(judged(train, run, trace_at=asked)[0])
    assert finding.step == 34 and "log" in blamed(finding)


@pytest.mark.parametrize(
    ("trainer", "through_python"),
    [
        ("a donating scan", lambda x: jax.pure_callback(np.copy, jax.ShapeDtypeStruct(x.shape, x.dtype), x)),
        ("Keras, four steps a call", lambda x: tf.reshape(tf.numpy_function(np.copy, [x], x.dtype), x.shape)),
    ],
)
def test_a_loop_that_may_not_run_again_gets_no_false_date(trainer, through_python):
    blocks, train = LOOPS[trainer]
    plain = spoiled(blocks, 34, size=4096)
    run = replace(plain, loss=lambda p, x: plain.loss(p, through_python(x)))
    report, _ = judged(train, run)
    (finding,) = problems(report)
    assert (finding.step, finding.location) == (None, None) and "steps 33 to 36" in str(report)
    assert "eager=True" in finding.hint
    (finding,) = problems(judged(train, run, eager=True)[0])
    assert finding.step == 34
