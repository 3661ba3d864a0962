"""Sparse and ragged gradients: the lookups that make them so."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gradbridge.evidence.graph import Graph
from gradbridge.evidence.location import Location, site_of
from gradbridge.report import Step

# A read, a cast and a copy may lie between a table and its lookup.
_MAX_DISTANCE = 6
_MAX_TOLD = 3


def lookups_in(graph: Graph) -> dict[str, Location]:
    """For each parameter whose rows are looked up, the first of the lookups that are nearest to it."""
    names = {node: name for name, node in graph.parameters.items()}
    lookups = sorted(node for node, role in graph.roles.items() if role == "lookup")
    front = {node: place for node in lookups if (place := graph.locations[node])}
    found: dict[str, Location] = {}
    for _ in range(_MAX_DISTANCE):
        front = {source: place for node, place in reversed(front.items()) for source in graph.inputs[node]}
        front = dict(reversed(front.items()))
        found = {names[node]: place.with_source() for node, place in front.items() if node in names} | found
    return found


def told_lookups(names: Iterable[str], lookups: Mapping[str, Location]) -> tuple[Step, ...]:
    places = {site_of(lookups[name]): lookups[name] for name in names if name in lookups}
    return tuple(Step("the gradient is made sparse by the lookup", p) for p in places.values())[:_MAX_TOLD]
