"""Two models whose steps alternate, as in a GAN. A fault of one is not cured by a good step of the other."""

import re
from functools import partial

import jax
import keras
import optax
import pytest
import tensorflow as tf
import torch

import gradbridge
from gradbridge.testing.expecting import steps_of
from gradbridge.watching.schedule import MAX_HELD_BYTES
from tests.across.large_trainers import JAX, RATE, TENSORFLOW, training
from tests.backends.torch.blocks import BLOCKS as TORCH
from tests.support import blamed, problems, slow_but

SMALL, ROUND, ROUNDS = 4096, 33, 44


def in_jax(runs):
    optimizer = optax.adam(RATE)

    def step(states, batches):
        for index, run in enumerate(runs):
            weights, moments = states[index]
            gradients = jax.grad(lambda named, loss, x: loss(*named.values(), x))(
                weights, run.loss, batches[index]
            )
            updates, moments = optimizer.update(gradients, moments)
            states[index] = optax.apply_updates(weights, updates), moments
        return states

    models = jax.tree.map(jax.numpy.array, [{"first": runs[0].weights}, {"second": runs[1].weights}])
    states, call = [(model, optimizer.init(model)) for model in models], jax.jit(step, donate_argnums=0)
    for batches in zip(*(run.batches for run in runs), strict=True):
        states = call(states, batches)


def in_tensorflow(wrap_each, wrap_both, runs):
    def make_step(run):
        params = {key: tf.Variable(start, name=key) for key, start in run.weights.items()}
        variables, optimizer = list(params.values()), keras.optimizers.Adam(RATE)

        def step(batch):
            with tf.GradientTape() as tape:
                loss = run.loss(params, batch)
            optimizer.apply(tape.gradient(loss, variables), variables)

        return wrap_each(step)

    first, second = map(make_step, runs)
    both = wrap_both(lambda x, y: (first(x), second(y)))
    for batches in zip(*(run.batches for run in runs), strict=True):
        both(*map(tf.constant, batches))


def in_torch(runs, skips=False, nan_in=None):
    models = torch.nn.ModuleList(
        torch.nn.ParameterDict({key: torch.tensor(start) for key, start in run.weights.items()})
        for run in runs
    )
    optimizers = [torch.optim.Adam(model.parameters(), RATE) for model in models]
    for number, batches in enumerate(zip(*(run.batches for run in runs), strict=True), 1):
        for run, model, optimizer, batch in zip(runs, models, optimizers, batches, strict=True):
            optimizer.zero_grad()
            (loss := run.loss(model, torch.tensor(batch))).backward()
            if number == nan_in and model is models[0]:
                optimizer.param_groups[0]["eps"] = float("nan")
            if loss.isfinite() or not skips:
                optimizer.step()


def plainly(function):
    return function


ONE_CALL = {"jit": (JAX, in_jax), "tf.function": (TENSORFLOW, partial(in_tensorflow, plainly, tf.function))}
APART = {
    "two tf.functions": (TENSORFLOW, partial(in_tensorflow, tf.function, plainly)),
    "eager TensorFlow": (TENSORFLOW, partial(in_tensorflow, plainly, plainly)),
    "PyTorch": (TORCH, in_torch),
}
ROUTES = slow_but(
    {name: (*route, SMALL) for name, route in (ONE_CALL | APART).items()}
    | {f"{name}, large": (*route, MAX_HELD_BYTES) for name, route in ONE_CALL.items()},
    "jit, large",
    "PyTorch",
)


def findings(train, blocks, activation, turn, bad_rounds, size=SMALL, **options):
    """From ROUND on, the model whose turn is given gets some negative batches."""
    factors = [
        [1] * (ROUND - 1) + [-1 if each == turn else 1] * bad_rounds + [1] * (ROUNDS - bad_rounds)
        for each in (0, 1)
    ]
    with gradbridge.watch(**options) as watcher:
        train([training(blocks, activation, each, size) for each in factors])
    return watcher.reports[0]


@pytest.mark.parametrize(("blocks", "train", "size"), ROUTES)
@pytest.mark.parametrize("turn", [0, 1])
def test_a_late_zero_has_the_step_of_its_own_model(blocks, train, size, turn):
    (finding,) = problems(findings(train, blocks, blocks.relu, turn, ROUNDS, size))
    assert finding.kind == "zeroed" and "relu" in blamed(finding)
    assert 2 * ROUND - 1 + turn in steps_of(finding)
    assert finding.step or train not in (in_torch, APART["eager TensorFlow"][1])


@pytest.mark.parametrize(("blocks", "train", "size"), ROUTES)
@pytest.mark.parametrize("turn", [0, 1])
def test_a_nan_in_one_model_is_not_blamed_on_its_update(blocks, train, size, turn):
    (finding,) = problems(findings(train, blocks, blocks.log, turn, 1, size))
    step = 2 * ROUND - 1 + turn
    assert finding.kind == "forward" and step in steps_of(finding)
    if size > SMALL or train is APART["eager TensorFlow"][1]:  # A tape shows none of its values.
        asked = int(re.search(r"trace_at=(\d+)", finding.hint)[1])
        assert finding.location is None and asked in steps_of(finding)
        (finding,) = problems(findings(train, blocks, blocks.log, turn, 1, size, trace_at=asked))
    assert finding.step == step and "log" in blamed(finding)


@pytest.mark.parametrize(("bad_rounds", "severity"), [(1, "note"), (2, "note"), (ROUNDS, "error")])
def test_only_a_model_s_own_steps_count_as_skipped(bad_rounds, severity):
    (finding,) = findings(partial(in_torch, skips=True), TORCH, TORCH.log, 0, bad_rounds).findings
    assert (finding.severity, finding.step) == (severity, 2 * ROUND - 1)


def test_a_nan_that_an_update_wrote_has_the_step_of_its_own_model():
    (finding,) = problems(findings(partial(in_torch, nan_in=ROUND), TORCH, TORCH.tanh, 0, 0))
    assert finding.step == 2 * ROUND - 1 and blamed(finding) == "optimizer.step()"


def test_a_nan_that_the_first_update_of_a_call_writes_has_that_step():
    weights = [tf.Variable(tf.ones(4), name=name) for name in "ab"]
    rates = [tf.Variable(0.01, trainable=False) for _ in weights]

    @tf.function
    def step():
        for weight, rate in zip(weights, rates, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight * weight)
            weight.assign_sub(rate * tape.gradient(loss, weight))

    with gradbridge.watch() as watcher:
        for number in range(1, 31):
            rates[0].assign(float("nan") if number == 20 else 0.01)
            step()
    (finding,) = problems(watcher.reports[0])
    assert (finding.step, finding.parameters) == (39, ("a",)) and "assign_sub" in blamed(finding)
