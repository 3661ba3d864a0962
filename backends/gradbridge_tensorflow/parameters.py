"""Finding and naming the parameters of Keras models, modules and containers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

import gradbridge_keras
from gradbridge import UsageError
from gradbridge.plugin import (
    Location,
    Parameter,
    container_items,
    describe_type,
    frozen_cause,
    is_instance,
    join_name,
    leaves,
    name_uniquely,
)
from gradbridge_keras.optimizers import is_unbuilt, legacy_keys, optimizer_variables
from gradbridge_tensorflow import internals

_NAMELESS = "Variable"


def is_model(value: Any) -> bool:
    return gradbridge_keras.is_layer(value) or isinstance(value, tf.Module)


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or gradbridge_keras.is_variable(value)


def unwrapped(value: Any) -> Any:
    """The tf.Variable inside a Keras 3 variable. Anything else is returned as it is."""
    return internals.inner_variable(value) if gradbridge_keras.is_variable(value) else value


def identity(variable: Any) -> object:
    """Equal for a variable and all that wraps it, as Keras does for mixed precision."""
    inner = unwrapped(variable)
    return internals.unique_key(inner) or id(inner)


def storage_of(value: Any) -> Any:
    """The tensor that stands for a variable in operations: its handle, or in TF1 its reference."""
    value = unwrapped(value)
    if isinstance(value, tf.RaggedTensor):
        return value.flat_values
    if not isinstance(value, tf.Variable):
        return value
    if isinstance(value, tf.distribute.DistributedValues) and tf.distribute.in_cross_replica_context():
        value = value.values[0]
    return value.handle if hasattr(value, "handle") else internals.reference_of(value)


def own_name(variable: Any) -> str | None:
    """The name that a variable was given, if any."""
    if gradbridge_keras.is_variable(variable):
        return str(variable.path)
    name = str(variable.name).removesuffix(":0") if isinstance(variable, tf.Variable) else _NAMELESS
    return None if re.fullmatch(rf"{_NAMELESS}(_\d+)?", name) else name


def named_parameters(params: Any) -> dict[str, Any]:
    """Every parameter by its unique name. Those that their owner has frozen are among them."""
    return name_uniquely(pair for path, leaf in leaves(params, _open) for pair in _named_in(path, leaf))


def describe(name: str, value: Any, frozen: bool = False, location: Location | None = None) -> Parameter:
    if gradbridge_keras.is_variable(value):
        parameter = gradbridge_keras.describe(name, value)
        return parameter._replace(frozen=parameter.frozen or "not_trainable") if frozen else parameter
    dtype = value.dtype.base_dtype
    cause = frozen_cause(dtype.name, not frozen and getattr(value, "trainable", True))
    shape = tuple(value.shape.as_list()) if value.shape.rank is not None else (None,)
    return Parameter(name, shape, dtype.name, cause, location)


def describe_all(params: Any, variables: Mapping[str, Any]) -> list[Parameter]:
    frozen = _frozen_by_layers(params)
    return [describe(name, value, id(value) in frozen) for name, value in variables.items()]


def trainable_parameters(params: Any) -> dict[str, Any]:
    variables = named_parameters(params)
    return {p.name: variables[p.name] for p in describe_all(params, variables) if not p.frozen}


def held_by(optimizer: Any, parameters: Mapping[str, Any]) -> list[str]:
    """A TensorFlow optimizer learns its variables when it is built, or at its first step."""
    if not hasattr(optimizer, "apply_gradients"):
        raise UsageError(
            f"optimizer is a {describe_type(optimizer)}. Pass a Keras optimizer, or a list of them."
        )
    if is_unbuilt(optimizer):
        return list(parameters)
    built_for = map(unwrapped, optimizer_variables(optimizer) or ())
    held = {*map(internals.unique_key, built_for), *legacy_keys(optimizer)}
    return [name for name, value in parameters.items() if internals.unique_key(unwrapped(value)) in held]


def _is_legacy_layer(value: Any) -> bool:
    """Keras 2 is `tf_keras`, and up to TensorFlow 2.15 also `keras` itself."""
    return isinstance(value, tf.Module) and any(
        is_instance(value, package, "layers.Layer") for package in ("tf_keras", "keras")
    )


def _open(value: Any) -> Iterable[tuple[object, Any]] | None:
    return None if is_model(value) or isinstance(value, tf.RaggedTensor) else container_items(value)


def _named_in(path: str, leaf: Any) -> Iterable[tuple[str, Any]]:
    if gradbridge_keras.is_layer(leaf) or gradbridge_keras.is_variable(leaf):
        return gradbridge_keras.named_weights(path, leaf)
    if _is_legacy_layer(leaf):
        weights = leaf.weights if leaf.built or not hasattr(leaf, "fit") else ()
        return [(join_name(path, own_name(weight) or _NAMELESS), weight) for weight in weights]
    if isinstance(leaf, tf.Module):
        return [pair for key, member in _members(leaf) for pair in _named_in(join_name(path, key), member)]
    if isinstance(leaf, (tf.Variable, tf.Tensor, tf.RaggedTensor)):
        return [(own_name(leaf) or path if not path or path.isdigit() else path, leaf)]
    if leaf is None:
        return ()
    raise UsageError(
        f"params{f'.{path}' if path else ''} is a {describe_type(leaf)}, which TensorFlow cannot train. "
        "Make it a tf.Variable, or pass it after params as a further argument."
    )


def _members(module: Any) -> Iterator[tuple[str, Any]]:
    """The variables and Keras layers in a module's attributes, by attribute path."""
    seen: set[int] = set()

    def children(value: Any) -> Iterable[tuple[object, Any]] | None:
        if gradbridge_keras.is_layer(value) or _is_legacy_layer(value):
            return None
        members = container_items(value)
        if members is None and isinstance(value, tf.Module):
            members = [item for item in vars(value).items() if not item[0].startswith("_self_")]
        if members is None or id(value) in seen:
            return None
        seen.add(id(value))
        return members

    for path, value in leaves(module, children):
        if is_variable(value) or gradbridge_keras.is_layer(value) or _is_legacy_layer(value):
            yield path, value


def _frozen_by_layers(params: Any) -> set[int]:
    """Keras 2 freezes a layer without telling its variables."""
    layers = []
    for _, leaf in leaves(params, _open):
        is_plain_module = isinstance(leaf, tf.Module) and not _is_legacy_layer(leaf)
        layers += [member for _, member in _members(leaf)] if is_plain_module else [leaf]
    built = [
        layer for layer in layers if _is_legacy_layer(layer) and (layer.built or not hasattr(layer, "fit"))
    ]
    return {id(weight) for layer in built for weight in layer.non_trainable_weights}
