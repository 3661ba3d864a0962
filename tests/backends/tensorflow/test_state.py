"""After `diagnose` on a whole step, training goes as it would have."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradbridge
from tests.backends.tensorflow.helpers import both_modes, each_keras, the_problem, update
from tests.support import blamed

X = np.array([[0.5, -1.0], [1.5, 0.25]], np.float32)


def values(*owners):
    return [variable.numpy() for owner in owners for variable in owner.variables]


@both_modes
@each_keras
def test_a_new_optimizer_a_lazy_layer_and_a_second_model(library, wrap):
    def trained(diagnosing):
        keras.utils.set_random_seed(0)
        library.utils.set_random_seed(0)
        first, lazy, norm = (
            library.layers.Dense(3),
            library.layers.Dense(1),
            library.layers.BatchNormalization(),
        )
        optimizer = library.optimizers.Adam(0.1)
        first(X)

        @wrap
        def step(layers):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((lazy(first(X)) - norm(X, training=True)) ** 2)
            update(optimizer, tape, loss, first.weights + lazy.weights)
            return loss

        if diagnosing:
            report = gradbridge.diagnose(step, (first, lazy), optimizer=optimizer)
            assert not report.findings and len(report.parameters) == 4, report
        return [float(step((first, lazy))) for _ in range(3)], values(first, lazy, norm, optimizer)

    np.testing.assert_equal(trained(True), trained(False))


class Lazy(tf.Module):
    def __init__(self):
        self.scale, self.kernel = tf.Variable(1.0), None

    def __call__(self, x):
        if self.kernel is None:
            self.kernel = tf.Variable(tf.random.normal((2, 1)) + tf.random.truncated_normal((2, 1)))
            self.spare = tf.Variable(tf.random.uniform((1,)))
        return self.scale * x @ self.kernel + tf.stop_gradient(self.spare)


@both_modes
def test_a_lazy_module_gets_the_weights_of_its_seed_and_is_judged(wrap):
    def outcome(diagnosing):
        tf.random.set_seed(7)
        model = Lazy()
        loss = wrap(lambda m: tf.reduce_sum(m(X)))
        if diagnosing:
            assert the_problem(gradbridge.diagnose(loss, model), "stop_gradient").parameters == ("spare",)
        return float(loss(model)), values(model), float(tf.random.normal(()))

    np.testing.assert_equal(outcome(True), outcome(False))


def test_lazy_modules_without_a_seed_differ():
    tf.random.set_seed(None)
    models = Lazy(), Lazy()
    for model in models:
        gradbridge.diagnose(lambda m: tf.reduce_sum(m(X)), model)
    assert np.all(models[0].kernel.numpy() != models[1].kernel.numpy())


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("kind", ["embedding", "gru"])
def test_a_step_that_xla_compiles(kind, is_cut):
    keras.utils.set_random_seed(0)
    if kind == "gru":
        layers, x = [keras.layers.GRU(3)], tf.random.normal((8, 5, 3))
    else:
        layers, x = [keras.layers.Embedding(9, 3), keras.layers.Flatten()], tf.range(8)[:, None] % [3, 9]
    body, head, optimizer = keras.Sequential(layers), keras.layers.Dense(1), keras.optimizers.SGD()
    head(body(x))

    @tf.function(jit_compile=True)
    def step(models, x):
        with tf.GradientTape() as tape:
            hidden = tf.stop_gradient(body(x)) if is_cut else body(x)
            loss = tf.reduce_mean(tf.square(head(hidden) - 1))
        update(optimizer, tape, loss, body.trainable_weights + head.weights)
        return loss

    before = values(body, head)
    report = gradbridge.diagnose(step, (body, head), x)
    assert "stop_gradient" in blamed(the_problem(report, "stop_gradient")) if is_cut else report.ok
    np.testing.assert_equal(values(body, head), before)
    assert report.loss["total"] == pytest.approx(float(step((body, head), x)), rel=1e-5)


@both_modes
def test_two_updates_in_one_step(wrap):
    w, optimizer = tf.Variable([1.0, 2.0]), keras.optimizers.SGD()
    other = tf.Variable(1.0)

    def step(p):
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(w * w) + tf.square(other)
            update(optimizer, tape, loss, [w, other])

    assert not gradbridge.diagnose(wrap(step), [w, other]).findings
