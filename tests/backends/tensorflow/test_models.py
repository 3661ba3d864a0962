"""Real models: names, no false alarm, planted cuts, and nothing changed afterwards."""

import inspect
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradbridge
from tests.backends.tensorflow.helpers import both_modes, keras_2, name_of, patchable_state
from tests.support import blamed, problems


class Held(keras.layers.Layer):
    def call(self, x):
        return tf.stop_gradient(x)


def attention_model(middle):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((5,), dtype="int32")
    x = keras.layers.Embedding(11, 8, mask_zero=True, name="embed")(tokens)
    x = x + keras.layers.MultiHeadAttention(2, 4, dropout=0.1, name="attend")(x, x, use_causal_mask=True)
    x = keras.layers.LayerNormalization(name="norm")(x)
    x = middle(keras.layers.LSTM(4, name="recur")(x))
    return keras.Model(tokens, keras.layers.Dense(3, "softmax", name="head")(x))


def attention_loss(model):
    predicted = model(np.array([[1, 2, 2, 0, 0], [3, 4, 5, 6, 7]]), training=True)
    return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(np.array([0, 2]), predicted))


@both_modes
def test_attention_model(wrap):
    model = attention_model(keras.layers.Dropout(0.1))
    before = [variable.numpy() for variable in model.variables]
    report = gradbridge.diagnose(wrap(attention_loss), model)
    assert report.ok and [v.name for v in report.parameters] == [name_of(w) for w in model.weights], report
    assert {finding.kind for finding in report.findings} == {"duplicate_indices"}
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)

    report = gradbridge.diagnose(wrap(attention_loss), attention_model(Held(name="held")))
    (finding,) = problems(report)
    assert blamed(finding) == "return tf.stop_gradient(x)" and "held" in finding.location.module
    assert {v.name for v in report.parameters} - set(finding.parameters) == {"head/kernel", "head/bias"}


def test_a_key_bias_is_no_reason_for_a_second_pass():
    keras.utils.set_random_seed(0)
    layer, x, runs = keras.layers.MultiHeadAttention(2, 4), tf.random.normal((2, 5, 8)), []
    layer(x, x)
    report = gradbridge.diagnose(lambda layer: runs.append(1) or tf.reduce_sum(layer(x, x) ** 2), layer)
    assert report.findings == () and len(runs) == 1, report


def test_an_application():
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=3)
    images, before = tf.random.normal((4, 32, 32, 3)), model.get_weights()

    def loss(model, between):
        predicted = between(model(images, training=True))
        return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(np.arange(4) % 3, predicted))

    report = gradbridge.diagnose(loss, model, tf.identity)
    assert [finding.kind for finding in report.findings] == ["not_trainable"]
    (finding,) = problems(gradbridge.diagnose(loss, model, Held()))
    assert blamed(finding) == "return tf.stop_gradient(x)"
    assert list(finding.parameters) == [name_of(weight) for weight in model.trainable_weights]
    np.testing.assert_equal(model.get_weights(), before)


@both_modes
def test_keras_2(wrap):
    layers = [keras_2.layers.Dense(2, name=name) for name in ("cut", "frozen", "free")]
    model = keras_2.Sequential([keras_2.Input((2,)), layers[0], keras_2.layers.Lambda(tf.sign), *layers[1:]])
    layers[1].trainable = False
    optimizer = keras_2.optimizers.Adam()
    optimizer.build([layers[2].kernel])
    loss = wrap(lambda m: tf.reduce_sum(m(tf.ones((1, 2)))))
    report = gradbridge.diagnose(loss, model, optimizer=optimizer)
    assert [report[f"{layer.name}/bias"].status for layer in layers] == ["blocked", "frozen", "ok"]
    assert [f.parameters for f in report.findings if f.kind == "not_in_optimizer"] == [("free/bias",)]


def test_mixed_precision():
    layer = keras.layers.Dense(2, dtype="mixed_bfloat16", name="mixed")
    layer.build((1, 2))
    assert not gradbridge.diagnose(lambda m: tf.reduce_sum(m(tf.ones((1, 2)))), layer).findings


def test_a_layer_that_was_built_while_frozen_agrees_with_the_tape():
    layer = keras.layers.Dense(2, trainable=False, name="thawed")
    layer.build((1, 2))
    layer.trainable = True
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.ones((1, 2))))
    has_gradient = tape.gradient(loss, layer.kernel) is not None
    report = gradbridge.diagnose(lambda m: tf.reduce_sum(m(tf.ones((1, 2)))), layer)
    assert report[name_of(layer.kernel)].cause == (None if has_gradient else "not_recorded")


def test_names_in_modules_and_containers():
    inner, outer = tf.Module(), tf.Module()
    inner.scale, inner.parent = tf.Variable(1.0), outer
    outer.blocks, outer.tied, outer.dense = [inner], inner.scale, keras.layers.Dense(1, name="out")
    outer.dense.build((1, 1))
    params = {"net": outer, "more": [tf.Variable(1.0, name="ignored")]}
    links = gradbridge.connectivity(lambda p: inner.scale * 2, params)
    assert list(links["total"]) == [
        "net.blocks.0.scale",
        *(f"net.dense.{name_of(weight)}" for weight in outer.dense.weights),
        "more.0",
    ]
    flat = [tf.Variable(1.0, name="w"), tf.Variable(1.0, name="w"), tf.Variable(1.0)]
    assert list(gradbridge.connectivity(lambda p: p[0] * 2, flat)["total"]) == ["w", "w#2", "2"]


@both_modes
def test_random_state_is_kept(wrap):
    generator, w = tf.random.Generator.from_seed(1), tf.Variable(1.0)

    def draws(diagnosing):
        tf.random.set_seed(3)
        generator.reset_from_seed(1)
        noise = wrap(lambda: tf.random.normal(()) + tf.random.uniform((), seed=2) + generator.normal(()))
        shuffled = lambda: tf.random.shuffle(tf.range(9.0), seed=5)[0]  # noqa: E731
        first = noise() + shuffled()
        if diagnosing:
            gradbridge.diagnose(lambda: w * noise() + shuffled(), [w])
        return float(first), float(noise()), float(shuffled())

    assert draws(True) == draws(False)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_behind(error):
    w, calls = tf.Variable(1.0), keras.metrics.Mean()

    def loss(p):
        calls.update_state(w.assign_add(1.0))
        raise error

    gradbridge.diagnose(lambda: w * 2, [w])
    before = patchable_state()
    with pytest.raises(error):
        gradbridge.diagnose(loss, [w])
    assert patchable_state() == before and inspect.isbuiltin(np.asarray)
    assert (w.numpy(), calls.count.numpy()) == (1, 0)


def test_other_threads_are_not_disturbed():
    w, other, seen = tf.Variable(1.0), tf.Variable(2.0), []

    def train():
        with tf.GradientTape() as tape:
            loss = tf.square(other)
        seen.append(float(other.assign_sub(tape.gradient(loss, other))) + np.exp(tf.constant(0.0)))

    def loss(p):
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        return w * 2

    assert not gradbridge.diagnose(loss, [w]).findings
    assert (seen, other.numpy()) == ([-1], -2)
