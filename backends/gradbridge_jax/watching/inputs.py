"""Keeping the inputs of a call, which the script may donate or write to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradbridge_jax import recognition
from gradbridge_jax.guards import unguarded

Put = Callable[[Any], Callable[[], Any]]


def is_gone(value: Any) -> bool:
    return type(value).__name__ in ("ArrayImpl", "PRNGKeyArray") and value.is_deleted()


def kept(inputs: Sequence[Any], copies: bool) -> list[Any]:
    values = list(inputs)
    with unguarded():
        if copies:
            arrays = [i for i, value in enumerate(values) if recognition.is_array(value)]
            for position, copy in zip(arrays, _copied([values[i] for i in arrays]), strict=True):
                values[position] = copy
        return [value if type(value).__name__ == "ArrayImpl" else _snapshot(value) for value in values]


def stored(inputs: Sequence[Any], put: Put) -> Callable[[], list[Any]] | None:
    """None if one is gone, or lies partly on another host."""
    if any(is_gone(each) or not getattr(each, "is_fully_addressable", True) for each in inputs):
        return None
    with unguarded():
        getters = [_stored(each, put) for each in inputs]

    def restore() -> list[Any]:
        with unguarded():
            return [get() for get in getters]

    return restore


def _stored(value: Any, put: Put) -> Callable[[], Any]:
    if recognition.is_ref(value):
        get = _stored(value[...], put)
        return lambda: jax.new_ref(get())
    if isinstance(value, np.ndarray):
        return put(value)
    if type(value).__name__ != "ArrayImpl" or value.weak_type:  # A key, or a scalar.
        (copy,) = kept([value], copies=True)
        return lambda: copy
    # Off the CPU, the script's own array would hold on to its host copy.
    get = put(np.asarray(jax.device_put(value, may_alias=jax.default_backend() == "cpu")))
    place = value.sharding if value.committed else None
    return lambda: jax.device_put(get(), place)


def _snapshot(value: Any) -> Any:
    """A ref may be written to later, and so may the NumPy buffer of a data loader."""
    if recognition.is_ref(value):
        return jax.new_ref(value[...])
    return value.copy() if isinstance(value, np.ndarray) else value


@jax.jit
def _copied(arrays: list[Any]) -> list[Any]:
    return list(map(jnp.copy, arrays))
