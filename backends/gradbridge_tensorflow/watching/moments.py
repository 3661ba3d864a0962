"""Which variable of a graph is a moment of which weight, whoever wrote the optimizer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gradbridge_tensorflow import internals
from gradbridge_tensorflow.tracing import rules
from gradbridge_tensorflow.watching.iterators import uses_of

_MAX_DISTANCE = 10


def moments_of(
    graph: Any, arguments: Sequence[Any], weights: Collection[int], others: Collection[int]
) -> dict[int, int]:
    """For a weight, the first other variable of its size that its write reads closely. All by position."""
    sizes = {index: internals.stored_bytes(arguments[index]) for index in (*weights, *others)}
    users: dict[Any, list[int]] = {}
    for index in others:
        for operation in uses_of(graph.inputs[index]):
            users.setdefault(operation, []).append(index)
    found = {}
    for weight in weights:
        writes = [each for each in uses_of(graph.inputs[weight]) if rules.writes_variable(each.type)]
        found[weight] = min((i for i in _behind(writes, users) if sizes[i] == sizes[weight]), default=None)
    claims = Counter(found.values())
    return {weight: index for weight, index in found.items() if index is not None and claims[index] == 1}


def _behind(operations: Sequence[Any], users: Mapping[Any, Sequence[int]]) -> list[int]:
    found: list[int] = []
    for _ in range(_MAX_DISTANCE):
        found += [index for operation in operations for index in users.get(operation, ())]
        operations = list(dict.fromkeys(tensor.op for each in operations for tensor in each.inputs))
    return found
