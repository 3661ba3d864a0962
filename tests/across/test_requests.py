"""A script asks for the gradient of something that cannot have one."""

from contextlib import suppress
from functools import partial

import flax.linen
import jax
import keras
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import tensorflow as tf
import torch

import gradbridge

X = np.float32([[1, 2], [3, 5], [0, 4]])


def torch_statistics():
    norm = torch.nn.BatchNorm1d(2)
    loss = norm(torch.tensor(X)).pow(3).sum()
    torch.autograd.grad(loss, [norm.weight, norm.running_mean])  # asks


def torch_gradient(create_graph):
    point = torch.ones(2, requires_grad=True)
    loss = point.pow(3).sum()
    (slope,) = torch.autograd.grad(loss, point, retain_graph=True, create_graph=create_graph)
    torch.autograd.grad(loss, slope)  # asks


def torch_data():
    data = torch.tensor(X)
    torch.autograd.grad(torch.nn.Linear(2, 1)(data).sum(), data)  # asks


def tensorflow_statistics(skips_none, wrap=lambda step: step):
    norm = keras.layers.BatchNormalization()
    norm.build(X.shape)

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((norm(X, training=True) - 1) ** 3)
        grads = tape.gradient(loss, [weight.value for weight in norm.weights])  # asks
        for gradient, weight in zip(grads, norm.weights, strict=True):
            if gradient is not None or not skips_none:
                weight.assign_sub(0.01 * gradient)

    for _ in range(4):
        step()


def tensorflow_gradient():
    point = tf.Variable([1.0, 2.0])
    with tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_sum(point**3)
    slope = tape.gradient(loss, point)
    curvature = tape.gradient(loss, slope)  # asks
    point.assign_sub(slope / curvature)


def jax_statistics():
    norm = flax.linen.BatchNorm(use_running_average=False)
    variables = norm.init(jax.random.key(0), X)

    def loss(variables):
        return ((norm.apply(variables, X, mutable=["batch_stats"])[0] - 1) ** 3).sum()

    for _ in range(4):
        grads = jax.grad(loss)(variables)  # asks
        variables = jax.tree.map(lambda value, gradient: value - 0.01 * gradient, variables, grads)


def pytensor_statistics():
    weight, mean = pytensor.shared(np.ones(2), name="weight"), pytensor.shared(np.zeros(2), name="mean")
    mean.default_update = 0.9 * mean + 0.1 * (X * weight).mean(0)
    pytensor.grad((X * weight).var(), [weight, mean])  # asks


def pytensor_gradient():
    point = pt.vector("point")
    loss = pt.cosh(point).sum()
    slope = pytensor.grad(loss, point)
    pytensor.grad(loss, slope)  # asks


@pytest.mark.parametrize(
    ("script", "severity", "hint"),
    [
        (torch_statistics, "error", "only for the trainable"),
        (partial(torch_gradient, True), "error", "second derivative"),
        (partial(torch_gradient, False), "error", "second derivative"),
        (torch_data, "error", "requires_grad_"),
        (partial(tensorflow_statistics, False), "error", "only for the trainable"),
        (partial(tensorflow_statistics, False, tf.function), "error", "only for the trainable"),
        (partial(tensorflow_statistics, True), "note", "only for the trainable"),
        (tensorflow_gradient, "error", "second derivative"),
        (jax_statistics, "note", "only for the trainable"),
        (pytensor_statistics, "error", "only for the trainable"),
        (pytensor_gradient, "error", "second derivative"),
    ],
)
def test_the_line_that_asked_is_named_with_a_hint_that_fits(script, severity, hint):
    with suppress(Exception), gradbridge.watch() as watcher:
        script()
    (finding,) = watcher.reports[0].findings
    assert (finding.severity, finding.location.text.endswith("# asks")) == (severity, True), finding
    assert hint in finding.hint
