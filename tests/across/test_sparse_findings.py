"""What a watch says when a sparse or ragged gradient ends the script, or is clipped with repeated rows."""

import inspect

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytensor
import pytensor.sparse
import pytest
import tensorflow as tf
import torch
from jax.experimental import sparse

import gradbridge

ROWS = [1, 1, 1, 2]


def torch_table(use):
    table, dense = torch.nn.Embedding(5, 2, sparse=True), torch.nn.Embedding(4, 2)
    rows = table(torch.tensor(ROWS))  # lookup
    (rows * dense(torch.tensor(ROWS))).sum().backward()
    use(table)


def tensorflow_table(use, wrap=lambda step: step):
    table = tf.Variable(tf.ones((5, 2)), name="table")

    @wrap
    def step():
        with tf.GradientTape() as tape:
            rows = tf.gather(table, ROWS)  # lookup
            loss = tf.reduce_sum(rows**2)
        use(tape.gradient(loss, table))

    step()


def tensorflow_function(use):
    tensorflow_table(use, tf.function)


def tensorflow_ragged(use):
    table = tf.ragged.constant([[1.0, 2.0], [3.0]])
    with tf.GradientTape() as tape:
        tape.watch(table.values)
        loss = tf.reduce_sum(table * table)
    use(tape.gradient(loss, table))


def jax_table(use, wrap=lambda step: step):
    def step(params):
        use(sparse.grad(lambda p: (p["table"] @ p["head"]).sum())(params)["table"])

    wrap(step)({"table": sparse.BCOO.fromdense(jnp.eye(3)), "head": jnp.ones(3)})


def jax_jitted(use):
    jax_table(use, jax.jit)


def pytensor_table(use):
    table = pytensor.shared(np.ones((5, 2)), name="table")
    rows = pytensor.sparse.sparse_grad(table[np.array(ROWS)])  # lookup
    use(pytensor.function([], pytensor.grad((rows**2).sum(), table))())


def findings_after(script, use):
    with pytest.raises(Exception) as raised, gradbridge.watch() as watcher:
        script(use)
    return raised.value, [finding for report in watcher.reports for finding in report.findings]


FAILING = [
    (torch_table, lambda table: table.weight.grad.view(-1)),
    (torch_table, lambda table: table.weight.grad.tolist()),
    (torch_table, lambda table: torch.optim.Adam(table.parameters()).step()),
    (torch_table, lambda table: torch.nn.utils.clip_grad_norm_(table.parameters(), 1.0)),
    (tensorflow_table, lambda gradient: gradient.numpy()),
    (tensorflow_table, lambda gradient: np.isnan(gradient)),
    (tensorflow_table, lambda gradient: np.mean(gradient)),
    (tensorflow_function, lambda gradient: 0.1 * gradient),
    (tensorflow_ragged, lambda gradient: tf.norm(gradient)),
    (jax_table, lambda gradient: gradient.mean()),
    (jax_jitted, lambda gradient: jnp.sqrt(gradient)),
    (pytensor_table, lambda gradient: gradient.ravel()),
    (pytensor_table, lambda gradient: np.isnan(gradient)),
]


@pytest.mark.parametrize(("script", "use"), FAILING)
def test_the_line_that_raised_the_parameter_the_lookup_and_the_fix(script, use):
    error, findings = findings_after(script, use)
    (finding,) = (each for each in findings if each.kind != "not_in_optimizer")
    assert (finding.kind, finding.location.line) == ("not_dense", use.__code__.co_firstlineno)
    assert type(error).__name__ in finding.detail and "densify" in finding.hint
    assert len(finding.parameters) == 1 and "table" in finding.parameters[0]
    has_lookup = script is tensorflow_function or "# lookup" in inspect.getsource(script)
    assert [step.location.text.endswith("# lookup") for step in finding.related] == [True] * has_lookup


def sparse_input(_):
    adjacency = torch.eye(3).to_sparse()
    adjacency.numpy()


@pytest.mark.parametrize(
    ("script", "use"),
    [
        (torch_table, sparse_input),
        (torch_table, lambda table: table.weight.grad.coalesce(1)),
        (torch_table, lambda table: table.weight.numpy()),
        (tensorflow_table, lambda gradient: tf.reduce_sum(gradient, no_such_option=1)),
        (tensorflow_table, lambda gradient: np.ones(2) + np.ones(3)),
        (tensorflow_table, lambda gradient: tf.norm(tf.ragged.constant([[1.0], []]))),
        (jax_table, lambda gradient: 1 / 0),
        (pytensor_table, lambda gradient: np.ones(2).reshape(3)),
    ],
)
def test_another_exception_is_not_blamed_on_the_gradient(script, use):
    assert {finding.severity for finding in findings_after(script, use)[1]} <= {"note"}


@pytest.mark.parametrize("script", [torch_table, tensorflow_table, tensorflow_function, pytensor_table])
def test_repeated_rows_name_their_lookup(script):
    with gradbridge.watch() as watcher:
        script(lambda _: None)
    (finding,) = watcher.reports[0].findings
    assert finding.kind == "duplicate_indices" and finding.location.text.endswith("# lookup")


def test_diagnose_names_the_lookup_too():
    model = keras.Sequential([keras.Input((4,), dtype="int32"), keras.layers.Embedding(5, 2)])
    (finding,) = gradbridge.diagnose(lambda m: tf.reduce_sum(m(tf.constant([ROWS]))), model).findings
    assert finding.kind == "duplicate_indices" and finding.location.file == __file__


def clipping_in_tensorflow(clip, wrap=lambda step: step, **options):
    table, head = tf.Variable(tf.ones((5, 2)), name="table"), tf.Variable([1.0, 2.0], name="head")
    optimizer = keras.optimizers.SGD(0.1, **options)

    @wrap
    def step():
        with tf.GradientTape() as tape:
            rows = tf.gather(table, ROWS)  # lookup
            loss = tf.reduce_sum((rows * head) ** 2)
        optimizer.apply(clip(tape.gradient(loss, [table, head])), [table, head])  # clips

    for _ in range(4):
        step()


def by_norm(grads):
    return [tf.clip_by_norm(gradient, 1.0) for gradient in grads]  # clips


def by_value(grads):
    return [tf.clip_by_value(gradient, -1.0, 1.0) for gradient in grads]  # clips


def by_the_right_norm(grads):
    return tf.clip_by_global_norm(grads, 1.0, use_norm=gradbridge.global_norm(grads))[0]


@pytest.mark.parametrize(
    "train",
    [
        lambda: clipping_in_tensorflow(lambda grads: tf.clip_by_global_norm(grads, 1.0)[0]),  # clips
        lambda: clipping_in_tensorflow(by_norm, tf.function),
        lambda: clipping_in_tensorflow(by_value),
        lambda: clipping_in_tensorflow(list, clipnorm=1.0),
        lambda: clipping_in_tensorflow(list, tf.function, global_clipnorm=1.0),
    ],
)
def test_clipping_over_repeated_rows_is_a_wrong_update(train):
    with gradbridge.watch() as watcher:
        train()
    (finding,) = watcher.reports[0].findings
    assert finding.kind == "wrong_update" and finding.location.text.endswith("# clips")
    assert [step.location.text.endswith("# lookup") for step in finding.related] == [True]


@pytest.mark.parametrize(
    "train",
    [
        lambda: clipping_in_tensorflow(by_the_right_norm),
        lambda: clipping_in_tensorflow(gradbridge.coalesce, clipnorm=1.0),
        lambda: clipping_in_tensorflow(gradbridge.coalesce, tf.function, global_clipnorm=1.0),
        lambda: clipping_in_tensorflow(lambda grads: tf.clip_by_global_norm(grads, 1e9)[0]),
    ],
)
def test_clipping_that_is_right_or_changes_nothing(train):
    with gradbridge.watch() as watcher:
        train()
    assert watcher.ok, watcher.reports[0]
