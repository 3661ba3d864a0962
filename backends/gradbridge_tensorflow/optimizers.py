"""Which variables an optimizer updates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradbridge import UsageError
from gradbridge.plugin import describe_type
from gradbridge_keras import is_unbuilt, optimizer_variables
from gradbridge_keras.optimizers import legacy_keys
from gradbridge_tensorflow import internals, variables


def held_by(optimizer: Any, parameters: Mapping[str, Any]) -> list[str]:
    """A TensorFlow optimizer learns its variables when it is built, or at its first step."""
    if not hasattr(optimizer, "apply_gradients"):
        raise UsageError(
            f"optimizer is a {describe_type(optimizer)}. Pass a Keras optimizer, or a list of them."
        )
    if is_unbuilt(optimizer):
        return list(parameters)
    built_for = map(variables.unwrapped, optimizer_variables(optimizer) or ())
    held = {*map(internals.unique_key, built_for), *legacy_keys(optimizer)}
    return [
        name for name, value in parameters.items() if internals.unique_key(variables.unwrapped(value)) in held
    ]
