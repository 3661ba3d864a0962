"""The weights of Keras 3 layers: finding, naming and describing them."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from gradbridge.plugin import Parameter, frozen_cause, is_instance, join_name
from gradbridge_keras import internals


def is_layer(value: Any) -> bool:
    """Whether it is a Keras 3 layer or model. Only Keras 3 has `keras.Layer`."""
    return "keras" in sys.modules and is_instance(value, "keras", "Layer")


def is_variable(value: Any) -> bool:
    return is_instance(value, "keras", "Variable", internals.VARIABLE_CLASS)


def engine_of(value: Any) -> str | None:
    """What a layer or variable runs on: "torch", "jax" or "tensorflow". None for other values."""
    return str(sys.modules["keras"].backend.backend()) if is_layer(value) or is_variable(value) else None


def is_variable_on(engine: str, value: Any) -> bool:
    return is_variable(value) and engine_of(value) == engine


def named_weights(path: str, value: Any) -> list[tuple[str, Any]]:
    """The weights of a layer, or a lone variable, found at `path` in the user's containers."""
    if is_layer(value):
        return [(join_name(path, weight.path), weight) for weight in value.weights]
    return [(value.path if not path or path.isdigit() else path, value)]


def describe(name: str, variable: Any) -> Parameter:
    dtype = str(variable.dtype)
    return Parameter(name, tuple(variable.shape), dtype, frozen_cause(dtype, variable.trainable))


def state_variables(layers: Iterable[Any]) -> list[Any]:
    """Every variable that a forward pass may change: weights, seeds and metrics."""
    found = [variable for layer in layers for variable in (*layer.variables, *layer.metrics_variables)]
    return list({id(variable): variable for variable in found}.values())
