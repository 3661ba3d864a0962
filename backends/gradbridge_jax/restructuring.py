"""Named gradients as a pytree, and their way back into the structure that optimizers take."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradbridge import NamedGradients
from gradbridge.plugin import Differentiation
from gradbridge_jax import recognition
from gradbridge_jax.jaxprs.trees import flatten, name_of
from gradbridge_jax.parameters import Model


class Restructure:
    """Holds no arrays and compares by value, so that it can pass through jit as static data."""

    def __init__(self, model: Model) -> None:
        slots = model.trainable
        self.keras_variables = {name: slot.key for name, slot in slots.items() if slot.holder == "keras"}
        by_variable = {id(variable): name for name, variable in self.keras_variables.items()}
        by_index = {slot.key: name for name, slot in slots.items() if slot.holder == "tree"}
        self._structure = model.tree.structure
        self._parts: list[Any] = []
        for index, (path, leaf) in enumerate(zip(*model.tree[:2], strict=True)):
            if index in by_index:
                self._parts.append(by_index[index])
            elif recognition.is_nnx(leaf):
                self._parts.append(_nnx_part(path, leaf, slots))
            elif recognition.is_keras(leaf):
                variables = getattr(leaf, "trainable_variables", leaf)
                members, structure = jax.tree.flatten(variables)
                self._parts.append((structure, tuple(by_variable.get(id(member)) for member in members)))
            else:  # Equinox filters out what does not train, and Optax alone wants a gradient for every leaf.
                self._parts.append(None if model.is_in_equinox(path) else _zeros_for(leaf))

    def __call__(self, gradients: Mapping[str, Any]) -> Any:
        return self._structure.unflatten([_filled(part, gradients) for part in self._parts])

    def __hash__(self) -> int:
        return hash(self._structure)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Restructure) and (self._structure, self._parts) == (
            other._structure,
            other._parts,
        )


def _nnx_part(prefix: tuple[Any, ...], node: Any, names: Mapping[str, Any]) -> Any:
    nnx = sys.modules["flax.nnx"]
    flat = flatten(nnx.state(node, nnx.Param) if recognition.is_nnx_module(node) else node)
    members = ((name_of((*prefix, *path)), leaf) for path, leaf in zip(*flat[:2], strict=True))
    return flat.structure, tuple(name if name in names else _zeros_for(leaf) for name, leaf in members)


def _zeros_for(leaf: Any) -> Any:
    if not recognition.is_array(leaf) and not recognition.is_host_number(leaf):
        return None
    return jax.ShapeDtypeStruct(jnp.shape(leaf), jax.typeof(leaf).dtype)


def _filled(part: Any, gradients: Mapping[str, Any]) -> Any:
    if isinstance(part, str):
        return gradients[part]
    if isinstance(part, tuple):
        return part[0].unflatten([_filled(member, gradients) for member in part[1]])
    return None if part is None else jnp.zeros(part.shape, part.dtype)


def _flatten(gradients: NamedGradients) -> tuple[Any, Any]:
    children = [(jax.tree_util.DictKey(name), gradient) for name, gradient in gradients.items()]
    layout = gradients.layout()
    return children, (layout.names, layout.source and layout.source.restructure)


def _unflatten(static: tuple[tuple[str, ...], Any], values: Iterable[Any]) -> NamedGradients:
    names, restructure = static
    variables = {**dict.fromkeys(names), **getattr(restructure, "keras_variables", {})}
    source = Differentiation(None, None, {}, variables, restructure=restructure)
    return NamedGradients(zip(names, values, strict=True), source)


jax.tree_util.register_pytree_with_keys(NamedGradients, _flatten, _unflatten)
