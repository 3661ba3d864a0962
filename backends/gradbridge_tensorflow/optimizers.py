"""Which variables an optimizer updates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradbridge import UsageError
from gradbridge.plugin import describe_type
from gradbridge_keras import optimizer_variables
from gradbridge_tensorflow import internals, variables


def held_by(optimizer: Any, parameters: Mapping[str, Any]) -> list[str]:
    """A TensorFlow optimizer learns its variables when it is built, or at its first step."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not hasattr(optimizer, "apply_gradients"):
        raise UsageError(
            f"optimizer is a {describe_type(optimizer)}. Pass a Keras optimizer, or a list of them."
        )
    built_for, keys = optimizer_variables(optimizer) or (), internals.optimized_keys(optimizer)
    held = {internals.unique_key(variables.unwrapped(variable)) for variable in built_for} | set(keys)
    if not held:
        raise UsageError(
            f"This {describe_type(optimizer)} holds no variables yet, so none can be missing from it. Call "
            "optimizer.build(variables) or take one step first, or omit optimizer=."
        )
    return [
        name for name, value in parameters.items() if internals.unique_key(variables.unwrapped(value)) in held
    ]
