"""Cutting one step out of a trace that spans several."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradbridge.plugin import Flow, Gradients, Graph, Location, ancestors
from gradbridge_torch.parameters import Inventory
from gradbridge_torch.tracing.builder import Builder
from gradbridge_torch.tracing.flow import Probe


class Excerpts:
    def __init__(self, builder: Builder, probe: Probe) -> None:
        self._builder, self._probe = builder, probe
        self.start = 0
        """The first node of the current step."""
        self.first_call: int | None = None
        """The node at which this step first called a module."""
        self._early_escapes: set[Location | None] | None = None

    def end_step(self) -> None:
        self.start, self.first_call = len(self._builder.graph), None

    def nodes(self, ends: Sequence[int]) -> tuple[set[int], list[int]]:
        """The nodes of this step's forward pass, and its escapes. Set-up and logging lie before it."""
        graph = self._builder.graph
        needed = ancestors(ends, graph.sources)
        leaves = {node for _, node in self._builder.values.leaves.values()}
        computed = (
            node for node in needed if node >= self.start and not leaves.isdisjoint(graph.inputs[node])
        )
        start = min(computed, default=len(graph))
        start = start if self.first_call is None else min(start, self.first_call)
        escapes = graph.escapes[bisect_left(graph.escapes, self.start) :]
        # A value may leave before the first operation. Logging does too, but not in the very first step.
        if self._early_escapes is None:
            self._early_escapes = {graph.locations[node] for node in escapes}
        escapes = [node for node in escapes if node >= start or graph.locations[node] in self._early_escapes]
        return ancestors([*needed, *escapes, *range(start, len(graph))], graph.sources), escapes

    def leaves_among(self, nodes: set[int]) -> list[Any]:
        leaves = [held() for held, node in self._builder.values.leaves.values() if node in nodes]
        return [leaf for leaf in leaves if leaf is not None]

    def cut_out(
        self,
        nodes: set[int],
        ends: Mapping[str, int],
        escapes: Sequence[int],
        leaves: Mapping[str, Any],
        inventory: Inventory,
    ) -> tuple[Graph, Callable[[Gradients], Flow]]:
        """One step's part of the trace, and a function that gives its flow."""
        graph, numbers = self._builder.graph.excerpt(nodes, self.relocator(inventory))
        own = {name: node for name, leaf in leaves.items() if (node := self._node_of(leaf)) in numbers}
        graph.parameters = {name: numbers[node] for name, node in own.items()}
        graph.terms = {name: numbers[node] for name, node in ends.items()}
        graph.escapes = [numbers[node] for node in escapes]
        probe = self._probe
        return graph, lambda gradients: probe.flow(own, gradients).excerpt(graph, numbers)

    def relocator(self, inventory: Inventory) -> Callable[[Location | None], Location | None]:
        """A function that puts the paths of modules in the place of their identities."""
        paths = {str(key): inventory.path_of(module) for key, (_, module) in inventory.modules.items()}
        return lambda place: (
            place._replace(module=paths.get(place.module)) if place and place.module else place
        )

    def _node_of(self, tensor: Any) -> int | None:
        values = self._builder.values
        return values.known_leaf(tensor) if tensor.is_leaf else values.node_of(tensor)
