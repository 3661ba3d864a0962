"""Observing what each value and each gradient holds, to find where a zero or a NaN is born."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from gradbridge.plugin import Flow, Gradient, Gradients, Health
from gradbridge_torch import internals
from gradbridge_torch.measuring import health_of
from gradbridge_torch.tracing.history import History, functions_behind
from gradbridge_torch.tracing.values import UPDATE, Source, Values, tensors_in

Edge = tuple[int, int]
_REARRANGING = frozenset({"view", "reshape", "transpose", "permute", "contiguous", "flatten", "unsqueeze"})


def owners(history: History, roots: Sequence[Any]) -> dict[Any, int | None]:
    """The node of the call that made each autograd node. One call, such as `linear`, may make several."""
    found: dict[Any, int | None] = {}
    for function in functions_behind(root.grad_fn for root in roots):
        owner = found[function] = next(iter(history.marks(function).values()), found.get(function))
        for earlier, _ in function.next_functions:
            if earlier is not None:
                found.setdefault(earlier, owner)
    return found


class Probe:
    def __init__(self, tensors: Values) -> None:
        self._graph, self._tensors = tensors.graph, tensors
        self.values: dict[int, Health] = {}
        self.cotangents: dict[int, Health] = {}
        self.contributions: dict[Edge, Health] = {}
        self._saw_nan = False

    def measure(self, node: int, tensor: Any) -> None:
        graph = self._graph
        op, inputs = graph.ops[node], graph.inputs[node]
        if op in _REARRANGING and len(inputs) == 1 and inputs[0] in self.values:
            self.values[node] = self.values[inputs[0]]
        elif "empty" not in op:
            self.values[node] = self._health_of(tensor)

    def read_if_known(self, arguments: Sequence[Any]) -> bool:
        """Measure a call's inputs, unless it reads new data or an infinite constant, which need nodes."""
        if internals.in_transform() or any(map(_is_infinite, arguments)):
            return False
        for tensor in tensors_in(arguments):
            node = self._tensors.node_of(tensor)
            if node is None or node == UPDATE:
                return False
            self._read(node, tensor)
        return True

    def with_data(self, inputs: Sequence[Any], known: list[Source], arguments: Sequence[Any]) -> list[Source]:
        """The sources of a call, with nodes for the data and the infinite constants that it reads."""
        if any(source.node == UPDATE for source in known):
            return known
        graph, values = self._graph, self._tensors
        by_tensor = {id(source.tensor): source for source in known}
        sources = []
        for tensor in inputs:
            source = by_tensor.get(id(tensor))
            if source is None:
                source = by_tensor[id(tensor)] = Source(tensor, graph.add("input", role="input"), False)
                values.bind(tensor, source.node)
            self._read(source.node, tensor)
            sources.append(source)
        for number in filter(_is_infinite, arguments):
            sources.append(Source(None, graph.add("constant"), False))
            self.values[sources[-1].node] = Health.of(number)
        return sources

    @contextmanager
    def backward(self, roots: Sequence[Any], safely: Callable[..., Any]) -> Iterator[None]:
        """Observe a backward pass from `roots`."""
        history = self._tensors.history
        self.cotangents, self.contributions = {}, {}
        made_by = {function: node for function, node in owners(history, roots).items() if node is not None}
        sources = {function: _sources(history, function) for function in made_by if function.next_functions}
        readers = Counter(source for each in sources.values() for source in each.values())
        handles, observe = [], self._observe
        try:
            for function, inputs in sources.items():
                # What a value's only reader sends is that value's cotangent, which is measured anyway.
                edges = {at: (made_by[function], node) for at, node in inputs.items() if readers[node] > 1}
                # The nodes inside one call, such as the transpose in `linear`, may have nothing to show.
                if (outputs := history.marks(function)) or edges:
                    handles.append(function.register_hook(partial(safely, observe, outputs, edges)))
            yield
        finally:
            for handle in handles:
                handle.remove()

    def flow(self, parameters: Mapping[str, int], gradients: Gradients) -> Flow:
        cotangents = dict(self.cotangents)
        for name, gradient in gradients.items():
            if isinstance(gradient, Gradient) and name in parameters:
                cotangents[parameters[name]] = Health.of_range(gradient.norm, gradient.norm)
        return Flow(self._graph, self.values, cotangents, self.contributions)

    def _health_of(self, tensor: Any) -> Health:
        health = health_of(tensor, self._saw_nan)
        self._saw_nan = self._saw_nan or health is Health.NAN
        return health

    def _read(self, node: int, tensor: Any) -> None:
        # An optimizer changes a leaf without giving it a new node.
        if node not in self.values or node == self._tensors.known_leaf(tensor):
            self.measure(node, tensor)

    def _observe(
        self,
        outputs: Mapping[int, int],
        edges: Mapping[int, Edge],
        sent: Sequence[Any],
        arrived: Sequence[Any],
    ) -> None:
        for position, node in outputs.items():
            if arrived[position] is not None:
                self.cotangents[node] = self._health_of(arrived[position])
        for position, edge in edges.items():
            if sent[position] is not None:
                health, earlier = self._health_of(sent[position]), self.contributions.get(edge)
                self.contributions[edge] = health if earlier is None else Health.joint([earlier, health])


def _is_infinite(value: Any) -> bool:
    return type(value) is float and math.isinf(value)


def _sources(history: History, function: Any) -> dict[int, int]:
    """The node behind each edge of an autograd node, by position. Edges within one call have none."""
    edges = enumerate(function.next_functions)
    nodes = {position: history.node_at(*edge) for position, edge in edges if edge[0] is not None}
    return {position: node for position, node in nodes.items() if node is not None}
