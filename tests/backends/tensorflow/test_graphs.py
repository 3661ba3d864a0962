"""TF1 graphs."""

import numpy as np
import pytest
import tensorflow as tf

import gradbridge
from tests.support import assert_valid_json, blamed, problems

v1 = tf.compat.v1


@pytest.fixture(params=["resource", "reference"])
def variable(request):
    """Makes variables inside a fresh graph. Ref variables come with v1 control flow."""
    is_modern = request.param == "resource"
    v1.enable_control_flow_v2() if is_modern else v1.disable_control_flow_v2()
    with tf.Graph().as_default():
        yield lambda name, value, **more: v1.Variable(value, name=name, use_resource=is_modern, **more)
    v1.enable_control_flow_v2()


def test_structure_without_a_feed(variable):
    x = v1.placeholder(tf.float32, (None,), name="x")
    used, cut, spare = (variable(name, 1.0) for name in ("used", "cut", "spare"))
    logged = variable("logged", 1.0)
    tf.tanh(logged * x)
    loss = tf.reduce_sum(used * x + tf.round(cut * x))
    v1.train.AdamOptimizer().minimize(loss, var_list=[used])
    v1.train.Saver()
    count = len(loss.graph.get_operations())
    report = gradbridge.diagnose(loss, [used, cut, spare, logged])
    assert [v.cause for v in report.parameters] == [None, "non_differentiable", "never_read", "discarded"]
    assert report.structural and len(loss.graph.get_operations()) == count
    assert blamed(report["logged"]) == "tf.tanh(logged * x)"
    assert_valid_json(report)


def test_a_session_supplies_values_and_stays_usable(variable):
    x = v1.placeholder(tf.float32, (), name="x")
    w, steps = variable("w", 1.0), variable("steps", 0, trainable=False)
    _, power = tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, h * w), (0, x))
    with tf.control_dependencies([steps.assign_add(1)]):
        loss = tf.cond(x > 0, lambda: power, lambda: -power)
    change = w.assign(3.0)
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        session.run(change)
        assert session.run(loss, {x: 1.0}) == 9
        session.graph.finalize()
        report = gradbridge.diagnose(loss, [w], feed={"x:0": 2.0}, session=session)
        assert not report.findings and (report.loss["total"], report["w"].gradient.norm) == (18, 12)
        assert session.run(steps) == 1 and session.run(loss, {x: 2.0}) == 18


def test_zeros_and_nans_are_placed(variable):
    x = v1.placeholder(tf.float32, (2,), name="x")
    dead, rooted = variable("dead", 1.0), variable("rooted", 1.0)
    off = tf.nn.relu(dead * x - 9)
    root = tf.sqrt(rooted * x)
    report = gradbridge.diagnose(tf.reduce_sum(off + root), [dead, rooted], feed={x: [0.0, 1.0]})
    assert (report["dead"].cause, blamed(report["dead"])) == ("zeroed", "off = tf.nn.relu(dead * x - 9)")
    assert (report["rooted"].cause, blamed(report["rooted"])) == ("backward", "root = tf.sqrt(rooted * x)")


def test_embeddings_tensor_arrays_and_functions(variable):
    table, scale = variable("table", np.ones((4, 2), np.float32)), variable("scale", 2.0)
    rows = tf.map_fn(lambda row: row * scale, tf.nn.embedding_lookup(table, [1, 1, 3]))
    loss = tf.function(tf.reduce_sum)(rows)
    report = gradbridge.diagnose(loss, [table, scale], feed={})
    assert report.ok and report["table"].gradient == (pytest.approx(np.sqrt(40)), "sparse", True)


def test_custom_gradients_python_and_missing_rules(variable):
    @tf.custom_gradient
    def doubled(x):
        return tf.round(x), lambda upstream: upstream * x

    custom, outside, unruled = (variable(name, 2.0) for name in ("custom", "outside", "unruled"))
    resized = tf.raw_ops.ResizeArea(images=unruled * tf.ones((1, 2, 2, 1)), size=(1, 1))
    loss = doubled(custom * 1) * v1.py_func(np.exp, [outside], tf.float32) * tf.reduce_sum(resized)
    report = gradbridge.diagnose(loss, [custom, outside, unruled], feed={})
    assert [verdict.cause for verdict in report.parameters] == [None, "left_framework", "no_gradient_rule"]
    assert report["custom"].gradient.norm == pytest.approx(4 * np.exp(2))


def test_a_write_that_is_run_separately(variable):
    w, cache = variable("w", 1.0), variable("cache", 0.0, trainable=False)
    cache.assign(w * 2)
    (finding,) = problems(gradbridge.diagnose(tf.square(cache), [w]))
    assert (finding.kind, blamed(finding)) == ("state_write", "cache.assign(w * 2)")


def test_a_callable_loss_and_value_and_grad(variable):
    params = {"w": variable("w", 3.0)}
    assert gradbridge.diagnose(lambda p: tf.square(p["w"]), params, feed={})["w"].gradient.norm == 6
    _, gradients = gradbridge.value_and_grad(tf.square(params["w"]), params)
    train = v1.train.GradientDescentOptimizer(0.25).apply_gradients(gradients.pairs())
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        session.run(train)
        assert session.run(params["w"]) == 1.5


def test_bad_feeds_and_sessions(variable):
    w = variable("w", 1.0)
    loss = w * v1.placeholder(tf.float32, (), name="rate")
    with pytest.raises(gradbridge.UsageError, match="no value for 'rate'"):
        gradbridge.diagnose(loss, [w], feed={})
    with pytest.raises(gradbridge.UsageError, match="'speed:0'"):
        gradbridge.diagnose(loss, [w], feed={"speed:0": 1.0})
    with (
        pytest.raises(gradbridge.UsageError, match="session of that graph"),
        v1.Session(graph=tf.Graph()) as other,
    ):
        gradbridge.diagnose(loss, [w], session=other)
