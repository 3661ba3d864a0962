"""Whose gradient a tensor is, so that it can be recognised on its way to an update."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from gradbridge.plugin import Graph, Handling, descendants
from gradbridge_tensorflow import internals, measuring
from gradbridge_tensorflow.tracing import rules
from gradbridge_tensorflow.watching.clipping import Clip

_REMEMBERED_CALLS = 8
_MAX_SEARCH = 40


class Handout(NamedTuple):
    """The results of one gradient call. It keeps no eager tensor alive."""

    names: dict[Hashable, str]
    """By `key_of`, of the results and of what clipping has made of them."""
    results: frozenset[Hashable]
    scale: Any
    clips: list[Clip]


def key_of(gradient: Any) -> Hashable:
    tensor = measuring.stored_values(gradient)
    if isinstance(tensor, internals.EagerTensor):
        return internals.tensor_id(tensor)
    return (internals.birth(tensor.graph), tensor.name) if _is_in_function(tensor) else None


def _is_in_function(tensor: Any) -> bool:
    return bool(tf.is_symbolic_tensor(tensor) and tensor.graph.building_function)


class Handouts:
    def __init__(self) -> None:
        self._latest: deque[Handout] = deque(maxlen=_REMEMBERED_CALLS)

    def add(self, results: Mapping[str, Any], scale: Any, clips: list[Clip]) -> None:
        keys = [key_of(result) for result in results.values()]
        names = dict(zip(keys, results, strict=True))
        if len(names) < len(keys):  # In a + b, both get the very same tensor.
            names = {key: name for key, name in names.items() if keys.count(key) == 1}
        names.pop(None, None)
        self._latest.appendleft(Handout(names, frozenset(names), scale, clips))

    def holding(self, gradient: Any) -> Handout | None:
        key = key_of(gradient)
        return next((handout for handout in list(self._latest) if key in handout.names), None)

    def name_of(self, gradient: Any) -> str | None:
        handout = self.holding(gradient)
        return handout and handout.names[key_of(gradient)]

    def source_of(self, value: Any) -> str | None:
        """The parameter whose gradient a tensor is, or in a graph is computed from."""

        def inputs(tensor: Any) -> list[Any]:
            is_open = _is_in_function(tensor) and tensor.op.type not in rules.SHAPE_READERS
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


def fates(
    graph: Graph, gradients: Mapping[int, str], parameters: Mapping[int, str], results: Collection[int]
) -> Iterator[Handling]:
    """What became of the gradients at these nodes, other than an update. `results` leave a function."""
    later = range(min(gradients, default=len(graph)), len(graph))
    computed = descendants(gradients, later, graph.sources)
    used = {*results, *(source for node in computed for source in graph.sources(node))}
    if not (computed.isdisjoint(results) and computed.isdisjoint(graph.escapes)):
        yield Handling("read", list(gradients.values()))
    for node in sorted(computed - used):
        if graph.ops[node] in ("add", "subtract") and (names := _read_by(graph, node, parameters)):
            yield Handling("dropped", names, graph.locations[node])


def _read_by(graph: Graph, node: int, parameters: Mapping[int, str]) -> Sequence[str]:
    reads = [source for source in graph.inputs[node] if graph.ops[source] == rules.READ]
    return [parameters[source] for read in reads for source in graph.inputs[read] if source in parameters]
