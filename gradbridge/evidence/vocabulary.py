"""The names of verdicts. They are part of the stable interface."""

from typing import Literal

Status = Literal["ok", "blocked", "unused", "frozen", "zero", "nonfinite", "error", "unknown"]
Severity = Literal["error", "warning", "note"]
CutCause = Literal[
    "stop_gradient", "non_differentiable", "left_framework", "state_write", "not_recorded", "no_gradient_rule"
]
FrozenCause = Literal["not_trainable", "integer_dtype"]
Form = Literal["dense", "sparse", "ragged"]

TOTAL = "total"
