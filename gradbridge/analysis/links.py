"""Structural verdicts: what the graph alone says about a parameter."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gradbridge.analysis.fault import Fault, sourced
from gradbridge.analysis.reach import Reach
from gradbridge.evidence.graph import Graph
from gradbridge.evidence.measurements import Parameter
from gradbridge.evidence.vocabulary import TOTAL


@dataclass
class Escapes:
    """What is known about the nodes at which values left the framework. The rest are harmless."""

    confirmed: dict[int, Collection[str]] = field(default_factory=dict)
    """The terms that each one changes."""
    unconfirmed: list[int] = field(default_factory=list)
    additive: list[int] = field(default_factory=list)
    """Confirmed ones that change the loss and no gradient: they are summands."""


class Row:
    """The connection of every parameter to one term."""

    def __init__(self, graph: Graph, term: str, escapes: Escapes) -> None:
        self.graph = graph
        self._escapes = escapes
        self.ends = list(graph.terms.values()) if term == TOTAL else [graph.terms[term]]
        returned = [node for node, terms in escapes.confirmed.items() if term == TOTAL or term in terms]
        self.reach = Reach(graph, self.ends + returned)

    def fault(self, parameter: Parameter) -> Fault | None:
        """Why the term gives a parameter no gradient, or None if a path exists."""
        if parameter.frozen:
            return Fault(parameter.frozen)
        node = self.graph.parameters.get(parameter.name)
        if node is None:
            return self._unused(parameter, None)
        reach = self.reach
        if reach.gives_gradient(node):
            cut = reach.behind_raising_cut.get(node) if reach.crossed else None
            return reach.describe(cut, node) if cut else None
        if reach.depends_on(node):
            return reach.blame(node)
        if self._suspected.depends_on(node):
            return self._suspected.blame(node)._replace(likely=True)
        return self._unused(parameter, node)

    @cached_property
    def _suspected(self) -> Reach:
        return Reach(self.graph, self._escapes.unconfirmed)

    def _unused(self, parameter: Parameter, node: int | None) -> Fault:
        if self.graph.blind:
            return Fault("unreached", detail=self.graph.blind)
        if node is None or node not in self.reach.read:
            return Fault("never_read", location=sourced(parameter.location))
        last = self.reach.last_use[node]
        return Fault("discarded", self.graph.ops[last], sourced(self.graph.locations[last]))


def rows_of(graph: Graph, escapes: Escapes) -> dict[str, Row]:
    """A row for the total, then one for each named term."""
    return {term: Row(graph, term, escapes) for term in dict.fromkeys([TOTAL, *graph.terms])}


def trainable_nodes(graph: Graph, parameters: Sequence[Parameter]) -> Mapping[int, str]:
    nodes = graph.parameters
    return {nodes[p.name]: p.name for p in parameters if not p.frozen and p.name in nodes}
