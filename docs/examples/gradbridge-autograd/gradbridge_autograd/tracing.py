"""Recording a forward pass, through a node type of our own, as a neutral graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import numpy as np
from autograd.core import backward_pass
from autograd.extend import Box, VJPNode, vspace
from autograd.tracer import getval, isbox, new_box, notrace_primitives, trace_stack

from gradbridge import densify
from gradbridge.plugin import Flow, Graph, Health, Locator, Nudge, Role

LOCATOR = Locator("autograd", "gradbridge_autograd", "numpy")
ROLES: dict[str, Role] = {
    "add": "sum",
    "subtract": "sum",
    "multiply": "scale",
    "sum": "reduce",
    "mean": "reduce",
}
SHAPE_ONLY = {"ndim", "shape", "size", "result_type", "isscalar", "zeros_like", "ones_like", "empty_like"}


class Node(VJPNode):
    """autograd makes one for each call of a primitive on a boxed value."""

    def __init__(self, value: Any, function: Any, args: Any, kwargs: Any, argnums: Any, parents: Any) -> None:
        self.trace, self.parents = parents[0].trace, ()
        self.names: set[str] = set().union(*(parent.names for parent in parents))
        self.vjp: Callable[[Any], Any] = lambda _: ()
        graph, op = self.trace.graph, function.__name__
        self.index = graph.add(op, LOCATOR.here(), role=ROLES.get(op))
        self.trace.values[self.index] = Health.of(value)
        cause = "non_differentiable" if function in notrace_primitives[VJPNode] else None
        try:
            if cause is None:
                super().__init__(value, function, args, kwargs, argnums, parents)
        except NotImplementedError:
            cause = "no_gradient_rule"
        for parent in parents:
            graph.cut(parent.index, self.index, cause) if cause else graph.connect(parent.index, self.index)
        self.trace.nodes.append(self)


class Trace:
    def __init__(self, terms: Callable[[Any], Any], values: Mapping[str, Any], nudge: Nudge | None) -> None:
        self.graph, self.nudge = Graph(), nudge or (lambda _, value: value)
        self.values: dict[int, Health] = {}
        self.nodes: list[Any] = []
        self.used: set[str] = set()
        known = notrace_primitives[VJPNode]
        notrace_primitives[Node] = {function for function in known if function.__name__ in SHAPE_ONLY}
        boxers = {
            kind: _boxer(Box.type_mappings.get(kind)) for kind in (np.ndarray, np.bool_, np.intp, bool, int)
        }
        with patch.dict(Box.type_mappings, boxers), trace_stack.new_trace() as level:
            self.terms = terms({name: new_box(v, level, self._root(name, v)) for name, v in values.items()})
        for name, term in self.terms.items():
            self.graph.terms[name] = term._node.index if isbox(term) else self.graph.add("constant")
            self.used |= term._node.names if isbox(term) else set()

    def flow(self) -> Flow:
        cotangents: dict[int, Health] = {}
        contributions: dict[tuple[int, int], Health] = {}

        def observed(node: Any, vjp: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def run(cotangent: Any) -> Any:
                cotangents[node.index], sent = Health.of(cotangent), list(vjp(cotangent))
                for parent, part in zip(node.parents, sent, strict=True):
                    contributions[node.index, parent.index] = Health.of(densify(part))
                return sent

            return run

        total = sum(self.terms.values())
        for node in self.nodes:
            node.vjp = observed(node, node.vjp)
        with suppress(Exception):  # A rule that raises has been reported already.
            backward_pass(vspace(getval(total)).ones(), total._node)
        return Flow(self.graph, self.values, cotangents, contributions)

    def _root(self, name: str, value: Any) -> Any:
        node = Node.new_root()
        node.trace, node.names, node.index = self, {name}, self.graph.add_parameter(name)
        self.values[node.index] = Health.of(value)
        self.nodes.append(node)
        return node


def _boxer(original: Any) -> Callable[[Any, int, Any], Any]:
    """Indices and masks have to stay plain, so they leave the trace. The core finds out if they matter."""

    def box(value: Any, level: int, node: Any) -> Any:
        if not isinstance(node, Node) or np.asarray(value).dtype.kind in "fc":
            return original(value, level, node)
        trace, graph = node.trace, node.trace.graph
        trace.used |= node.names
        return trace.nudge(
            graph.escape(node.index, graph.ops[node.index], graph.locations[node.index]), value
        )

    return box
