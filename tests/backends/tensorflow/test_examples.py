"""The programs of `gradbridge explain`, and the fixes that the hints lead to."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradbridge
from gradbridge_tensorflow.backend import TensorFlowBackend
from tests.cases.expectations import FOLDER
from tests.support import blamed, problems, python

EXAMPLES = TensorFlowBackend().examples()
v1 = tf.compat.v1


def run(source, folder):
    path = folder / f"program{len(list(folder.iterdir()))}.py"
    path.write_text(source)
    return runpy.run_path(str(path))


@pytest.mark.parametrize("kind", EXAMPLES)
def test_example(kind, tmp_path):
    broken, fixed = (run(source, tmp_path)["report"] for source in EXAMPLES[kind])
    assert kind in [finding.kind for finding in broken.findings], broken
    assert not fixed.findings, fixed


def test_loading_the_plugin_imports_no_framework():
    program = (
        "import sys, gradbridge; from gradbridge_tensorflow import map_rows, gradbridge_backend;"
        "backend = gradbridge_backend(); backend.owns(1), backend.version(), backend.examples();"
        "assert 'numpy' not in sys.modules; import numpy;"
        "gradbridge.densify([numpy.ones(1)]); print({'tensorflow', 'keras'} & set(sys.modules))"
    )
    assert python("-c", program).stdout == "set()\n"


def diagnose(case):
    return gradbridge.diagnose(case["loss"], case["params"], *case["args"], feed=case.get("feed"))


def built(name, folder, *changes):
    source = (FOLDER / "tensorflow" / f"{name}.py").read_text()
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    # AutoGraph takes equal code on equal lines for one function, and would lend the case this file's name.
    return run(f"\n{source}", folder)["build"]()


def assert_trains(case):
    assert diagnose(case).ok
    optimizer, values = keras.optimizers.Adam(0.02), []
    for _ in range(10):
        value, gradients = gradbridge.value_and_grad(case["loss"], case["params"], *case["args"])
        optimizer.apply_gradients(gradients.pairs())
        values.append(float(value))
    assert values[-1] < values[0]


def test_the_average_moves_inside_the_tape(tmp_path):
    name = "seq2seq_loss_averaged_outside_tape"
    (finding,) = problems(diagnose(built(name, tmp_path)))
    assert finding.op == "divide" and "inside the `with tf.GradientTape()` block" in finding.hint
    update = "optimizer.apply_gradients(zip(tape.gradient(mean, model.weights), model.weights))"
    case = built(
        name,
        tmp_path,
        ("mean = total", "    mean = total"),
        ("tape.gradient(mean, model.trainable_variables)", update),
        ("    @tf.function", "    optimizer = keras.optimizers.SGD()\n\n    @tf.function"),
    )
    values = [float(case["loss"](case["params"], *case["args"])) for _ in range(5)]
    assert values[-1] < values[0] and diagnose(case).ok


def test_the_table_becomes_a_tensor(tmp_path):
    name = "dtw_loss_through_variable_assign"
    assert "tf.tensor_scatter_nd_update" in problems(diagnose(built(name, tmp_path)))[0].hint
    changes = [
        ("    table = tf.Variable(edges, trainable=False)\n", ""),
        ("        for cell in", "        table = edges\n        for cell in"),
        (
            "table[i + 1, j + 1].assign(cost)",
            "table = tf.tensor_scatter_nd_update(table, [[i + 1, j + 1]], [cost])",
        ),
    ]
    assert_trains(built(name, tmp_path, *changes))


def test_the_table_becomes_a_tensor_in_a_graph(tmp_path):
    changes = [
        ("def fill(cell, _):", "def fill(cell, now):"),
        ("            now = table.read_value()\n", ""),
        ("v1.scatter_nd_update(table,", "tf.tensor_scatter_nd_update(now,"),
        ("table.read_value()[n, n]", "write"),
        ("(0, 0.0), **serial)", "(0, edges), **serial)\n        loss = loss[n, n]"),
    ]
    case = built("dtw_loss_graph_mode", tmp_path, *changes)
    assert diagnose(case).ok
    with case["loss"].graph.as_default(), v1.Session() as session:
        step = v1.train.GradientDescentOptimizer(0.02).minimize(case["loss"])
        session.run(v1.global_variables_initializer())
        values = [session.run([case["loss"], step], case["feed"])[0] for _ in range(10)]
    assert values[-1] < values[0]


def test_repeated_rows_are_densified(tmp_path):
    case = built("healthy_embedding_in_while_loop", tmp_path)
    report = diagnose(case)
    (note,) = report.findings
    assert (note.kind, report["table"].gradient.form) == (
        "duplicate_indices",
        "sparse",
    ) and "coalesce" in note.hint
    _, gradients = gradbridge.value_and_grad(case["loss"], case["params"], *case["args"])
    assert report["table"].gradient.norm == pytest.approx(np.linalg.norm(gradients["table"]), rel=1e-5)
    assert_trains(case)


def test_vectorized_map_becomes_map_rows(tmp_path):
    name = "ragged_vectorized_map_backward_fails"
    (finding,) = problems(diagnose(built(name, tmp_path)))
    assert "map_rows" in finding.hint and "tf.vectorized_map" in blamed(finding)
    changes = [
        ("import tensorflow as tf", "import tensorflow as tf\nfrom gradbridge_tensorflow import map_rows"),
        ("tf.vectorized_map(power, mixed, warn=False)", "map_rows(power, mixed)"),
    ]
    case = built(name, tmp_path, *changes)
    mix, (batch,) = case["params"]["mix"], case["args"]
    with tf.GradientTape() as tape:
        dense = tf.reduce_mean(
            [tf.reduce_sum(tf.abs(tf.signal.rfft(tf.transpose(row @ mix)))) for row in batch]
        )
    _, gradients = gradbridge.value_and_grad(case["loss"], case["params"], batch)
    np.testing.assert_allclose(gradients["mix"], tape.gradient(dense, mix), rtol=1e-5)
    assert_trains(case)
