"""One embedding model, with the same weights, in all four frameworks."""

import runpy

import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytensor
import pytensor.tensor as pt
import pytest
import tensorflow as tf
import torch

import gradbridge
from tests.support import ROOT

RATE, STEPS = 0.2, 20
RNG = np.random.default_rng(0)
WEIGHTS = {
    "table": RNG.normal(size=(6, 3)).astype("float32"),
    "head": RNG.normal(size=(3, 1)).astype("float32"),
}
ROWS = np.array([1, 4, 1, 1, 2])
TARGETS = np.float32([[1], [-1], [1], [1], [0]])


def by_numpy():
    weights = dict(WEIGHTS)
    while True:
        hidden = np.tanh(weights["table"][ROWS])
        miss = hidden @ weights["head"] - TARGETS
        grads = {"table": np.zeros((6, 3), "float32"), "head": hidden.T @ (2 * miss / len(ROWS))}
        np.add.at(grads["table"], ROWS, (2 * miss / len(ROWS)) @ weights["head"].T * (1 - hidden**2))
        yield np.mean(miss**2), grads
        weights = {name: value - RATE * grads[name] for name, value in weights.items()}


def by_torch():
    def loss(p):
        hidden = torch.nn.functional.embedding(torch.tensor(ROWS), p["table"], sparse=True).tanh()
        return (hidden @ p["head"] - torch.tensor(TARGETS)).square().mean()

    params = {name: torch.tensor(value, requires_grad=True) for name, value in WEIGHTS.items()}
    optimizer = torch.optim.SGD(params.values(), RATE)
    while True:
        value, grads = gradbridge.value_and_grad(loss, params)
        yield value, grads
        for gradient, parameter in grads.pairs():
            parameter.grad = gradient
        optimizer.step()


def by_jax():
    def loss(p):
        return jnp.mean((jnp.tanh(p["table"][ROWS]) @ p["head"] - TARGETS) ** 2)

    params = {name: jnp.array(value) for name, value in WEIGHTS.items()}
    optimizer = optax.sgd(RATE)
    state = optimizer.init(params)
    while True:
        value, grads = gradbridge.value_and_grad(loss, params)
        yield value, grads
        updates, state = optimizer.update(grads.tree(), state, params)
        params = optax.apply_updates(params, updates)


def by_tensorflow():
    def loss(p):
        return tf.reduce_mean((tf.tanh(tf.gather(p["table"], ROWS)) @ p["head"] - TARGETS) ** 2)

    params = {name: tf.Variable(value) for name, value in WEIGHTS.items()}
    optimizer = keras.optimizers.SGD(RATE)
    while True:
        value, grads = gradbridge.value_and_grad(loss, params)
        yield value, grads
        optimizer.apply_gradients(grads.pairs())


def by_pytensor():
    params = {name: pytensor.shared(value) for name, value in WEIGHTS.items()}
    value, grads = gradbridge.value_and_grad(
        pt.mean((pt.tanh(params["table"][ROWS]) @ params["head"] - TARGETS) ** 2), params
    )
    updates = [(p, (p - RATE * g).astype(p.dtype)) for g, p in grads.pairs()]
    step = pytensor.function(
        [], [value, *grads.values()], updates=updates, mode=pytensor.compile.Mode("py", None)
    )
    while True:
        number, *arrays = step()
        yield number, dict(zip(grads, arrays, strict=True))


@pytest.mark.parametrize("training", [by_torch, by_jax, by_tensorflow, by_pytensor])
def test_every_step_has_the_same_dense_gradients(training):
    losses = []
    for _, (value, grads), (expected_value, expected) in zip(
        range(STEPS), training(), by_numpy(), strict=False
    ):
        losses.append(float(value))
        assert losses[-1] == pytest.approx(expected_value, abs=1e-5)
        assert sorted(grads) == sorted(expected)
        for name, gradient in grads.items():
            assert gradbridge.densify(gradient) is gradient
            np.testing.assert_allclose(gradbridge.densify(gradient, to="numpy"), expected[name], atol=1e-5)
    assert losses[-1] < losses[0] / 4


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow", "pytensor"])
def test_the_portable_example_clips_by_the_true_norm_and_raises_no_alarm(framework, capsys):
    example = runpy.run_path(str(ROOT / "docs/examples/portable.py"))
    with gradbridge.watch() as watcher:
        example[f"with_{framework}"]()
    assert watcher.ok, watcher.reports

    table, rows, norms = example["TABLE"].copy(), example["ROWS"], []
    for _ in range(example["STEPS"]):
        gradient = np.zeros_like(table)
        np.add.at(gradient, rows, 0.4 * (table[rows] - 1))
        norms.append(np.linalg.norm(gradient))
        table -= example["RATE"] * gradient / max(norms[-1], 1)
    logged = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert logged == pytest.approx(norms, abs=1e-3) and logged[0] > 1 > 100 * logged[-1]
    assert example["prepared"]([np.array([np.nan])], 0) is None
