"""A broken and a fixed program for each kind of finding, for `gradbridge explain`."""

from __future__ import annotations

from gradbridge.plugin import Example

_PROGRAM = """\
import tensorflow as tf

import gradbridge
{imports}
params = {{"w": {w}, "b": {b}}}
x = tf.constant([[1.0, -2.0], [0.5, 3.0]])
{setup}

def loss(p, x):
    {body}


report = gradbridge.diagnose(loss, params, x{options})
"""
_W, _B = "tf.Variable([0.5, 0.25])", "tf.Variable(0.1)"
_HIDDEN = 'h = x * p["w"]'
_RESULT = 'return tf.reduce_mean(tf.square(h + p["b"]))'


def _program(
    *body: str, w: str = _W, b: str = _B, setup: str = "", options: str = "", imports: str = ""
) -> str:
    lines = body if body and body[-1].startswith("return") else (*(body or [_HIDDEN]), _RESULT)
    return _PROGRAM.format(
        w=w, b=b, setup=setup and f"{setup}\n", body="\n    ".join(lines), options=options, imports=imports
    )


def _step(mean: str) -> str:
    taped = ("with tf.GradientTape() as tape:", '    errors = tf.square(x * p["w"] + p["b"])')
    return _program(*taped, mean, "tape.gradient(mean, p)", "return mean")


def _optimized(variables: str) -> str:
    setup = f"optimizer = tf.keras.optimizers.SGD()\noptimizer.build({variables})"
    return _program(setup=setup, options=", optimizer=optimizer")


def _mapped(call: str, imports: str = "") -> str:
    setup = (
        "x = tf.RaggedTensor.from_row_lengths(x, [1, 1])\n\n\n"
        "@tf.function(input_signature=[tf.RaggedTensorSpec((None, None, 2), ragged_rank=1)])\n"
        "def spectra(rows):\n"
        f"    return {call}(lambda row: tf.reduce_sum(tf.abs(tf.signal.rfft(row))), rows)"
    )
    return _program('h = spectra(x * p["w"])', setup=setup, imports=imports)


def _with_rule(gradient: str) -> str:
    setup = f"\n\n@tf.custom_gradient\ndef cube(h):\n    return h**3, lambda upstream: {gradient}"
    return _program('h = cube(x * p["w"])', setup=setup, options=", verify=True")


def _resized(method: str) -> str:
    return _program(f'h = tf.image.resize((x * p["w"])[..., None], (1, 1), "{method}")')


def _penalised(penalty: str) -> str:
    return _program(_HIDDEN, f'return tf.reduce_mean(tf.square(h + p["b"])) + tf.reduce_mean({penalty})')


_HEALTHY = _program()
_SPARSE = """\
import contextlib

import tensorflow as tf

import gradbridge

table = tf.Variable(tf.ones((5, 4)))
with contextlib.suppress(AttributeError), gradbridge.watch() as watcher:
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(table, [1, 3]))
    gradient = tape.gradient(loss, table)
    values = {}.numpy()
(report,) = watcher.reports
"""

_RUN = """\
import tensorflow as tf

import gradbridge

rng = tf.random.Generator.from_seed(0)
w, v = (tf.Variable(0.3 * rng.normal((4, 16))) for _ in range(2))
x = rng.uniform((32, 4), -1, 1)

with gradbridge.watch() as watcher:
    optimizer = tf.keras.optimizers.SGD({rate})
    for _ in range(20):
        with tf.GradientTape() as tape:
            hidden = {hidden}
            loss = tf.reduce_mean(tf.square(hidden + x @ v - 1))
        gradients = tape.gradient(loss, [w, v])
        {update}
(report,) = watcher.reports
"""
_APPLY = "optimizer.apply_gradients(zip(gradients, [{}]))"
_DEEP = "x @ w\n            for _ in range(12):\n                hidden = {}tf.tanh(hidden) / 4"


def _run(hidden: str = "x @ w", update: str = _APPLY.format("w, v"), rate: float = 0.1) -> str:
    return _RUN.format(hidden=hidden, update=update, rate=rate)


EXAMPLES = {
    "stop_gradient": Example(_program('h = tf.stop_gradient(x * p["w"])'), _HEALTHY),
    "non_differentiable": Example(
        _program('h = tf.cast(x * p["w"] > 0, tf.float32)'), _program('h = tf.sigmoid(x * p["w"])')
    ),
    "left_framework": Example(
        _program('h = (x * p["w"]).numpy().mean()'), _program('h = tf.reduce_mean(x * p["w"])')
    ),
    "state_write": Example(
        _program('h = table.assign(x * p["w"])', setup="table = tf.Variable(x, trainable=False)"), _HEALTHY
    ),
    "not_recorded": Example(
        _step("mean = tf.reduce_mean(errors)"), _step("    mean = tf.reduce_mean(errors)")
    ),
    "no_gradient_rule": Example(_resized("area"), _resized("bilinear")),
    "never_read": Example(_program("h = x"), _HEALTHY),
    "discarded": Example(_program(_HIDDEN, 'return tf.reduce_mean(tf.square(x + p["b"]))'), _HEALTHY),
    "not_trainable": Example(_program(b="tf.Variable(0.1, trainable=False)"), _HEALTHY),
    "integer_dtype": Example(
        _program('h = x * tf.cast(p["w"], tf.float32)', w="tf.Variable([2, 1])"), _HEALTHY
    ),
    "zeroed": Example(
        _program('h = tf.nn.relu(x * p["w"] - 9)'), _program('h = tf.nn.softplus(x * p["w"] - 9)')
    ),
    "forward": Example(
        _program('h = p["w"] * tf.math.log(x)'), _program('h = p["w"] * tf.math.log(tf.abs(x))')
    ),
    "backward": Example(
        _program('h = tf.sqrt(tf.square(p["w"] - 0.5))'),
        _program('h = tf.sqrt(tf.square(p["w"] - 0.5) + 1e-6)'),
    ),
    "backward_failed": Example(
        _mapped("tf.vectorized_map"), _mapped("map_rows", "from gradbridge_tensorflow import map_rows\n")
    ),
    "wrong_gradient": Example(_with_rule("upstream * h**2"), _with_rule("3 * upstream * h**2")),
    "dead_term": Example(_penalised("tf.cast(h > 0, tf.float32)"), _penalised("tf.sigmoid(h)")),
    "partial_cut": Example(_program(_HIDDEN, "h = h * tf.stop_gradient(h)"), _program(_HIDDEN, "h = h * h")),
    "nonfinite_loss": Example(
        _program(_HIDDEN, f"{_RESULT} + tf.math.log(0.0)"),
        _program(_HIDDEN, f"{_RESULT} + tf.math.log(1e-6)"),
    ),
    "not_in_optimizer": Example(_optimized('[params["w"]]'), _optimized("list(params.values())")),
    "duplicate_indices": Example(
        _program('h = tf.gather(p["w"], [0, 0, 1])'),
        _program('h = tf.linalg.matvec(tf.one_hot([0, 0, 1], 2), p["w"])'),
    ),
    "not_dense": Example(_SPARSE.format("gradient"), _SPARSE.format("gradbridge.densify(gradient)")),
    "vanishing": Example(_run(_DEEP.format("")), _run(_DEEP.format("hidden + "))),
    "exploding": Example(_run(rate=100.0), _run()),
    "dead_units": Example(_run("tf.nn.relu(x @ w - 0.95)"), _run("tf.nn.relu(x @ w)")),
    "not_updated": Example(_run(rate=0.0), _run()),
    "wrong_update": Example(_run("tf.tanh(x @ w)", _APPLY.format("v, w")), _run("tf.tanh(x @ w)")),
}
