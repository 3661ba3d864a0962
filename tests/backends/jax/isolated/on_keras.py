"""Keras 3 on JAX. Run by test_isolated.py, since a process can choose Keras' backend only once."""

import jax
import keras
import numpy as np
import pytest

import gradbridge
from tests.support import blamed, problems

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 3, 4)


class Detach(keras.layers.Layer):
    def call(self, x):
        return keras.ops.stop_gradient(x)


def network(middle):
    keras.utils.set_random_seed(0)
    x = keras.Input((3, 4))
    y = keras.layers.MultiHeadAttention(2, 2, use_bias=False, name="attention")(x, x, use_causal_mask=True)
    y = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization(name="norm")(middle(y)))
    return keras.Model(x, keras.layers.Dense(1, kernel_regularizer="l2", name="head")(y))


def loss(model, x=X):
    return keras.ops.mean((model(x, training=True) - 1) ** 2) + sum(model.losses)


def bits(model):
    return [variable.numpy().tobytes() for variable in model.variables]


def test_a_healthy_model_keeps_its_state():
    model = network(keras.layers.Identity())
    before = bits(model)
    report = gradbridge.diagnose(loss, model)
    assert report.ok and report.backend == "jax" and list(report) == [weight.path for weight in model.weights]
    assert report["norm/moving_mean"].cause == "not_trainable"
    assert bits(model) == before
    assert np.isclose(report.loss["total"], loss(model), rtol=1e-5)


def test_a_cut_is_blamed_on_its_line_in_a_closure_too():
    model = network(Detach())
    (finding,) = problems(gradbridge.diagnose(lambda: loss(model), model.trainable_variables))
    assert blamed(finding) == "return keras.ops.stop_gradient(x)" and finding.location.library is None
    assert finding.parameters == tuple(weight.path for weight in model.get_layer("attention").weights)


def test_a_frozen_layer_and_one_that_the_optimizer_lacks():
    model = network(keras.layers.Identity())
    model.get_layer("attention").trainable = False
    optimizer = keras.optimizers.SGD()
    optimizer.build(model.get_layer("head").weights)
    report = gradbridge.diagnose(loss, model, optimizer=optimizer)
    assert report["attention/query/kernel"].status == "frozen"
    assert [(f.kind, f.parameters) for f in problems(report)] == [
        ("not_in_optimizer", ("norm/gamma", "norm/beta"))
    ]


def test_value_and_grad_updates_the_state_once_and_trains():
    model, twin = network(keras.layers.Identity()), network(keras.layers.Identity())
    first, grads = gradbridge.value_and_grad(loss, model)
    loss(twin)
    for ours, plain in zip(model.non_trainable_variables, twin.non_trainable_variables, strict=True):
        np.testing.assert_allclose(ours.numpy(), plain.numpy(), rtol=1e-5)
    assert [gradient.shape for gradient in grads.tree()] == [v.shape for v in model.trainable_variables]
    optimizer = keras.optimizers.SGD(0.05)
    for _ in range(5):
        optimizer.apply_gradients(jax.tree.map(lambda gradient: gradient.clip(-1, 1), grads).pairs())
        value, grads = gradbridge.value_and_grad(loss, model)
    assert value < first


@pytest.mark.parametrize("options", [{"steps_per_execution": 2}, {"run_eagerly": True}])
def test_watching_fit(options):
    layers = [keras.layers.Dense(2, name="trunk"), Detach(), keras.layers.Dense(1, name="head")]
    model = keras.Sequential([keras.Input((4,)), *layers], name="net")
    model.compile("sgd", "mse", **options)
    with gradbridge.watch(steps=2) as watcher:
        model.fit(X.reshape(6, 4), np.ones(6), batch_size=1, epochs=3, verbose=0)
    (report,) = watcher.reports
    assert list(report) == [weight.path for weight in model.weights]
    assert [finding.parameters for finding in problems(report)] == [("net/trunk/kernel", "net/trunk/bias")]


def test_a_cut_in_a_functional_model_is_blamed_on_its_definition():
    with gradbridge.watch(steps=2) as watcher:
        x = keras.Input((4,))
        hidden = keras.ops.stop_gradient(keras.layers.Dense(2)(x))  # culprit
        model = keras.Model(x, keras.layers.Dense(1)(hidden))
        model.compile("sgd", "mse")
        model.fit(X.reshape(6, 4), np.ones(6), batch_size=2, verbose=0)
    (finding,) = problems(watcher.reports[0])
    assert blamed(finding).endswith("# culprit")


def on_a_base():
    keras.utils.set_random_seed(0)
    base = keras.Sequential([keras.layers.Dense(4, "tanh", name="inner"), keras.layers.BatchNormalization()])
    x = keras.Input((3, 4))
    model = keras.Model(x, keras.layers.Dense(1, name="head")(base(x, training=False)))
    base.trainable = False
    return base, model


def fit(model):
    model.compile("adam", "mse")
    model.fit(X, X[..., :1], batch_size=1, epochs=6, verbose=0)


def test_transfer_learning_and_then_fine_tuning():
    base, model = on_a_base()
    with gradbridge.watch() as watcher:
        fit(model)
        assert watcher.ok and list(watcher.reports[0]) == ["head/kernel", "head/bias"]
        base.trainable = True
        fit(model)
    assert watcher.ok and watcher.reports[0][base.weights[0].path].gradient.norm > 0


@pytest.mark.filterwarnings("ignore:The model does not have any trainable weights")
def test_fitting_a_frozen_model_is_told():
    _, model = on_a_base()
    model.trainable = False
    with gradbridge.watch() as watcher:
        fit(model)
    (finding,) = problems(watcher.reports[0])
    assert finding.kind == "not_trainable" and "head/kernel" in finding.parameters
