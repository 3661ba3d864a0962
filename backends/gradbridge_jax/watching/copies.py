"""Target networks: parameters that get no gradient because they follow a trained copy of themselves."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gradbridge.plugin import Graph, Parameter

MIN_COSINE = 0.95
"""Between a move and the way to the trained copy. Weight decay alone gives about 0.7."""

Pairs = list[tuple[str, str]]


def mirrored(parameters: Sequence[Parameter], graph: Graph, starved: Collection[str]) -> list[Pairs]:
    """Groups of starved parameters, each paired with a trained one that runs beside it, not after it."""
    if not starved:
        return []
    downstream = {graph.parameters[name] for name in starved}
    fed: set[int] = set()
    for node in range(len(graph)):
        if not downstream.isdisjoint(sources := graph.sources(node)):
            downstream.add(node)
            fed.update(sources)
    trained: dict[object, list[tuple[str, str]]] = {}
    for parameter in parameters:
        if parameter.name not in starved and graph.parameters[parameter.name] not in fed:
            for rest, part in _without_one_part(parameter):
                trained.setdefault(rest, []).append((part, parameter.name))
    groups: dict[object, Pairs] = {}
    for parameter in parameters:
        for rest, part in _without_one_part(parameter) if parameter.name in starved else ():
            for other, name in trained.get(rest, ()):
                groups.setdefault((rest[0], part, other), []).append((parameter.name, name))
    return list(groups.values())


def _without_one_part(parameter: Parameter) -> list[tuple[tuple[object, ...], str]]:
    parts = tuple(parameter.name.replace("/", ".").split("."))
    return [((parts[:i], parts[i + 1 :], parameter.shape), part) for i, part in enumerate(parts)]


def follows(pairs: Pairs, before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> bool:
    """Whether the first of each pair is a copy of the second, or has moved straight towards it."""

    def joined(values: Mapping[str, Any], side: int) -> Any:
        return np.concatenate([np.asarray(values[pair[side]]).real.astype(float) for pair in pairs])

    follower, leader = joined(now, 0), joined(now, 1)
    if np.array_equal(follower, leader):
        return any(len(np.unique(now[name])) > 1 for name, _ in pairs)  # Constants are equal by chance.
    if before is None or follower.size < 2:
        return False
    move = follower - joined(before, 0)
    ways = (values - joined(before, 0) for values in (leader, joined(before, 1)))
    return any(move @ way > MIN_COSINE * np.linalg.norm(move) * np.linalg.norm(way) for way in ways)
