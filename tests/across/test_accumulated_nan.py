"""A NaN that waits in a sum of gradients, through finite steps, until the update hands it to the weights."""

import re

import jax
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf

import gradbridge
from gradbridge.testing.expecting import steps_of
from gradbridge.watching.schedule import MAX_HELD_BYTES
from tests.across.large_trainers import JAX, RATE, TENSORFLOW, pytensor, training, with_keras, with_optax
from tests.support import blamed, problems, slow_but

SMALL, PERIOD = 4096, 4


def jax_by_hand(run):
    weights, total = jax.tree.map(jax.numpy.array, dict(run.weights)), None
    differentiate = jax.jit(jax.grad(run.loss))
    for number, batch in enumerate(run.batches, 1):
        gradients = differentiate(weights, batch)
        total = gradients if total is None else jax.tree.map(jax.numpy.add, total, gradients)
        if number % PERIOD == 0:
            weights, total = jax.tree.map(lambda w, g: w - RATE * g, weights, total), None


def tensorflow_by_hand(wrap, skips=False, nan_in=None):
    def train(run):
        params = {key: tf.Variable(start, name=key) for key, start in run.weights.items()}
        sums = {key: tf.Variable(0 * start, trainable=False) for key, start in run.weights.items()}
        optimizer = keras.optimizers.SGD(RATE)
        optimizer.build(list(params.values()))

        def apply():
            optimizer.apply([each.read_value() for each in sums.values()], list(params.values()))
            for each in sums.values():
                each.assign(tf.zeros_like(each))

        @wrap
        def step(batch, is_due):
            with tf.GradientTape() as tape:
                loss = run.loss(params, batch)
            for key, gradient in tape.gradient(loss, params).items():
                if not skips or tf.math.is_finite(loss):
                    sums[key].assign_add(gradient)
            tf.cond(is_due, apply, lambda: None)

        for number, batch in enumerate(run.batches, 1):
            if number == nan_in:
                optimizer.learning_rate = float("nan")
            step(tf.constant(batch), tf.constant(number % PERIOD == 0))

    return TENSORFLOW, train


def pytensor_by_hand(run):
    _, batch, _, grads = pytensor.differentiated(run)
    sums = {p: pytensor.library.shared(0 * p.get_value()) for p in grads}
    add = pytensor.compiled([batch], [], [(sums[p], sums[p] + g) for p, g in grads.items()])
    apply = pytensor.compiled([], [], [(p, p - np.float32(RATE) * sums[p]) for p in grads])
    for number, values in enumerate(run.batches, 1):
        add(values)
        if number % PERIOD == 0:
            apply()
            for each in sums.values():
                each.set_value(np.zeros_like(each.get_value()))


ROUTES = {
    "Optax": with_optax(optax.MultiSteps(optax.adam(RATE), PERIOD)),
    "JAX by hand": (JAX, jax_by_hand),
    "Keras": with_keras("Adam", gradient_accumulation_steps=PERIOD),
    "Keras, six steps a call": with_keras("Adam", steps=6, gradient_accumulation_steps=PERIOD),
    "tf.function": tensorflow_by_hand(tf.function),
    "eager TensorFlow": tensorflow_by_hand(lambda step: step),
    "PyTensor": (pytensor.BLOCKS, pytensor_by_hand),
}


def findings(blocks, train, step, size=SMALL, steps=48, **options):
    with gradbridge.watch(**options) as watcher:
        train(training(blocks, blocks.log, [-1 if n == step else 1 for n in range(1, steps + 1)], size))
    return problems(watcher.reports[0])


@pytest.mark.parametrize(("blocks", "train"), slow_but(ROUTES, "Optax", "tf.function"))
@pytest.mark.parametrize(("step", "size"), [(33, SMALL), (30, SMALL), (33, MAX_HELD_BYTES)])
def test_it_is_not_blamed_on_the_update(blocks, train, step, size):
    (finding,) = findings(blocks, train, step, size)
    assert finding.kind == "forward" and step in steps_of(finding)
    if finding.location is None:
        asked = int(re.search(r"trace_at=(\d+)\)", finding.hint)[1])
        (finding,) = findings(blocks, train, step, size, trace_at=asked)
    assert finding.step == step and "log" in blamed(finding)


def test_a_batch_that_was_skipped_long_before_is_not_blamed_for_the_update():
    (finding,) = findings(*tensorflow_by_hand(lambda step: step, skips=True, nan_in=48), 33, steps=52)
    assert finding.step == 48 and "optimizer.apply" in blamed(finding)
