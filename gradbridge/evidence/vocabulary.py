"""The names of verdicts. They are part of the stable interface."""

from typing import Literal

Status = Literal["ok", "blocked", "unused", "frozen", "zero", "nonfinite", "error", "unknown"]
Severity = Literal["error", "warning", "note"]
CutCause = Literal[
    "stop_gradient", "non_differentiable", "left_framework", "state_write", "not_recorded", "no_gradient_rule"
]
"""Why an edge passes no gradient. `gradbridge explain CAUSE` describes each."""
FrozenCause = Literal["not_trainable", "integer_dtype"]
"""Why a parameter is not meant to get a gradient: it is declared so, or holds integers."""
Nature = Literal["statistic", "gradient", "constant"]
"""What something is whose gradient the script asks for, and that is no parameter.

statistic: state that the forward pass updates itself, such as the running mean of a batch normalisation.
gradient: the result of an earlier gradient call.
constant: any other value that the framework refuses to differentiate by.
"""
Form = Literal["dense", "sparse", "ragged"]
"""How a gradient is stored: whole, as indices with values, or as rows of unequal length."""

TOTAL = "total"
"""The name of a lone loss, and of the sum of named terms."""
