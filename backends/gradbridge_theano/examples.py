"""A broken and a fixed program for each kind of finding that a symbolic graph can have."""

from __future__ import annotations

from gradbridge.plugin import Example

_PROGRAM = """\
import numpy as np
import LIBRARY
import LIBRARY.tensor as tt
import gradbridge

w = LIBRARY.shared(np.array([0.5, 1.5]), name="w")
b = LIBRARY.shared(np.array([0.1, 0.2]), name="b")
x = tt.dvector("x")
{body}
report = gradbridge.diagnose(loss, [w, b], feed={{x: [1.0, 2.0]}}{options})
"""

_HEALTHY = "loss = tt.sum((w * x + b) ** 2)"
_STOP = "LIBRARY.gradient.disconnected_grad"
_DOUBLE = """\
class Double(LIBRARY.graph.op.Op):
    itypes = otypes = [tt.dvector]

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]
{rule}
loss = tt.sum((Double()(w * x) + b) ** 2)"""
_RULE = """
    def L_op(self, inputs, outputs, cotangents):
        return [{gradient}]
"""
_RIGHT_RULE = _DOUBLE.format(rule=_RULE.format(gradient="2 * cotangents[0]"))
_LOG = "loss = tt.sum(tt.log({}) + b)"

_BODIES = {
    "stop_gradient": (f"loss = tt.sum(({_STOP}(w * x) + b) ** 2)", _HEALTHY),
    "non_differentiable": (
        "loss = tt.sum((tt.floor(w * x) + b) ** 2)",
        f"soft = w * x\nloss = tt.sum((soft + {_STOP}(tt.floor(soft) - soft) + b) ** 2)",
    ),
    "left_framework": (
        "def loss(params):\n    return tt.sum((w.get_value() * x + b) ** 2)",
        "def loss(params):\n    return tt.sum((w * x + b) ** 2)",
    ),
    "state_write": (
        "h = LIBRARY.shared(np.zeros(2))\nh.default_update = w * x\nloss = tt.sum((h + b) ** 2)",
        "h = w * x\nloss = tt.sum((h + b) ** 2)",
    ),
    "no_gradient_rule": (_DOUBLE.format(rule=""), _RIGHT_RULE),
    "never_read": ("loss = tt.sum((w * x + w) ** 2)", _HEALTHY),
    "discarded": ("loss = tt.sum((w * x + tt.ones_like(b * x)) ** 2)", "loss = tt.sum((w * x + b * x) ** 2)"),
    "not_trainable": (f'b = tt.constant([0.1, 0.2], name="b")\n{_HEALTHY}', _HEALTHY),
    "integer_dtype": (
        f'b = LIBRARY.shared(np.array([1, 2]), name="b")\n{_HEALTHY}',
        f'b = LIBRARY.shared(np.array([1.0, 2.0]), name="b")\n{_HEALTHY}',
    ),
    "zeroed": (
        "loss = tt.sum((tt.clip(10 * w * x, 0, 1) + b) ** 2)",
        "loss = tt.sum((tt.tanh(w * x) + b) ** 2)",
    ),
    "forward": (
        "loss = tt.sum(tt.sqrt(w * x - 1) + b)",
        "loss = tt.sum(tt.sqrt(tt.maximum(w * x - 1, 1e-8)) + b)",
    ),
    "backward": (
        "loss = tt.sum(tt.sqrt(w * x - 0.5) + b)",
        "loss = tt.sum(tt.sqrt(w * x - 0.5 + 1e-8) + b)",
    ),
    "backward_failed": (_DOUBLE.format(rule=_RULE.format(gradient="2 * cotangents[0].sum()")), _RIGHT_RULE),
    "dead_term": (
        f"{_HEALTHY} + 0.1 * tt.sum(tt.neq(w, 0))",
        f"{_HEALTHY} + 0.1 * tt.sum(abs(w))",
    ),
    "partial_cut": (f"loss = tt.sum((w * {_STOP}(w) * x + b) ** 2)", "loss = tt.sum((w * w * x + b) ** 2)"),
    "nonfinite_loss": (_LOG.format("w * x - 1"), _LOG.format("w * x + 1")),
    "not_in_optimizer": (
        f"{_HEALTHY}\nupdates = {{w: w - 0.1 * LIBRARY.grad(loss, w)}}",
        f"{_HEALTHY}\nupdates = {{p: p - 0.1 * LIBRARY.grad(loss, p) for p in (w, b)}}",
    ),
}


def examples_for(library: str) -> dict[str, Example]:
    def program(kind: str, body: str) -> str:
        text = _PROGRAM.format(body=body, options=", optimizer=updates" if kind == "not_in_optimizer" else "")
        return text.replace("LIBRARY", library)

    return {kind: Example(*(program(kind, body) for body in bodies)) for kind, bodies in _BODIES.items()}
