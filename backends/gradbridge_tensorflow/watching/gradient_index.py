"""Whose gradient a tensor is, so that it can be recognised on its way to an update."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from gradbridge_tensorflow import internals, measuring
from gradbridge_tensorflow.tracing import rules
from gradbridge_tensorflow.watching.clipping import Clip

_REMEMBERED_CALLS = 8
_MAX_SEARCH = 40
MULTIPLES = ("scale", "quotient")


class CallResults(NamedTuple):
    """The results of one gradient call. It keeps no eager tensor alive."""

    names: dict[Hashable, str]
    """The parameter's name for each result and for what clipping has made of it, by `key_of`."""
    results: frozenset[Hashable]
    scale: Any
    clips: list[Clip]


def key_of(gradient: Any) -> Hashable:
    tensor = measuring.stored_values(gradient)
    if isinstance(tensor, internals.EagerTensor):
        return internals.tensor_id(tensor)
    return (internals.graph_number(tensor.graph), tensor.name) if _is_in_function(tensor) else None


def _is_in_function(tensor: Any) -> bool:
    return bool(tf.is_symbolic_tensor(tensor) and tensor.graph.building_function)


class GradientIndex:
    def __init__(self) -> None:
        self._latest: deque[CallResults] = deque(maxlen=_REMEMBERED_CALLS)
        self.clip_sites: set[object] = set()

    def add(self, results: Mapping[str, Any], scale: Any, clips: list[Clip]) -> None:
        keys = [key_of(result) for result in results.values()]
        names = dict(zip(keys, results, strict=True))
        if len(names) < len(keys):  # In a + b, both get the very same tensor.
            names = {key: name for key, name in names.items() if keys.count(key) == 1}
        names.pop(None, None)
        self._latest.appendleft(CallResults(names, frozenset(names), scale, clips))

    def holding(self, gradient: Any) -> CallResults | None:
        key = key_of(gradient)
        return next((entry for entry in list(self._latest) if key in entry.names), None)

    def name_of(self, gradient: Any) -> str | None:
        entry = self.holding(gradient)
        return entry and entry.names[key_of(gradient)]

    def source_of(self, value: Any, is_multiple: bool) -> str | None:
        """The parameter whose gradient a tensor is, or in a graph is computed from, or a multiple of."""

        def inputs(tensor: Any) -> list[Any]:
            is_open = _is_in_function(tensor) and tensor.op.type not in rules.SHAPE_READERS
            is_open = is_open and (not is_multiple or rules.ROLES.get(tensor.op.type) in MULTIPLES)
            return [each for each in tensor.op.inputs if each.shape.rank != 0] if is_open else []

        return only_source(measuring.stored_values(value), inputs, self.name_of)


def only_source(
    start: Any, inputs: Callable[[Any], Iterable[Any]], name_of: Callable[[Any], str | None]
) -> str | None:
    """The one name that a short search behind a value finds."""
    queue, names = [start], set()
    for value in queue:
        if len(queue) > _MAX_SEARCH:
            return None
        if name := name_of(value):
            names.add(name)
        else:
            queue += inputs(value)
    return names.pop() if len(names) == 1 else None
