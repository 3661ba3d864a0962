"""One step's part of a trace that spans many steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from gradbridge.plugin import Flow, Graph, Location

Relocate = Callable[[Location | None], Location | None]


class Excerpt:
    """A graph of its own with some nodes of a trace, in which no node reads one that is left out."""

    def __init__(
        self, trace: Graph, nodes: Iterable[int], escapes: Sequence[int], relocate: Relocate
    ) -> None:
        self._trace, self._relocate = trace, relocate
        self._escapes = escapes
        self.numbers = {node: number for number, node in enumerate(sorted(nodes))}
        """For a node of the trace, its number in the excerpt."""

    def graph(self, parameters: Mapping[str, int | None], terms: Mapping[str, int]) -> Graph:
        trace, numbers, relocate = self._trace, self.numbers, self._relocate
        graph = Graph()
        for node in numbers:
            inputs = [numbers[source] for source in trace.inputs[node]]
            number = graph.add(
                trace.ops[node], relocate(trace.locations[node]), inputs, trace.roles.get(node)
            )
            if node in trace.cuts:
                graph.cuts[number] = [
                    cut._replace(source=numbers[cut.source], target=number, scope=relocate(cut.scope))
                    for cut in trace.cuts[node]
                ]
        graph.parameters = {name: numbers[node] for name, node in parameters.items() if node in numbers}
        graph.terms = {name: numbers[node] for name, node in terms.items()}
        graph.escapes = [numbers[node] for node in self._escapes]
        graph.blind = trace.blind
        return graph

    def flow(self, graph: Graph, whole: Flow) -> Flow:
        numbers = self.numbers
        return Flow(
            graph,
            {number: whole.values[node] for node, number in numbers.items() if node in whole.values},
            {numbers[node]: health for node, health in whole.cotangents.items() if node in numbers},
            {
                (numbers[node], numbers[source]): health
                for (node, source), health in whole.contributions.items()
                if node in numbers and source in numbers
            },
        )
