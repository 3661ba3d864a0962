"""Recording a forward and a backward pass, through a node type of our own, as a neutral graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from autograd.builtins import container_take
from autograd.core import backward_pass
from autograd.extend import Box, VJPNode, vspace
from autograd.tracer import isbox, new_box, notrace_primitives, trace_stack

from gradbridge import densify
from gradbridge.plugin import TOTAL, CutCause, FlowBuilder, Graph, Health, Locator, Nudge, Role, Size

LOCATOR = Locator("autograd", "gradbridge_autograd", "numpy")
ROLES: dict[str, Role] = {
    **dict.fromkeys(("add", "subtract"), "sum"),
    **dict.fromkeys(("sum", "mean"), "reduce"),
    **dict.fromkeys(("maximum", "clip", "tanh"), "activation"),
    "multiply": "scale",
}
SHAPE_ONLY = {"ndim", "shape", "size", "result_type", "isscalar", "zeros_like", "ones_like", "empty_like"}
NUMBERS = (np.ndarray, np.float32, np.float64, np.bool_, np.intp, float, bool, int)


class Node(VJPNode):
    """autograd makes one for each call of a primitive on a boxed value."""

    def __init__(self, value: Any, function: Any, args: Any, kwargs: Any, argnums: Any, parents: Any) -> None:
        trace = self.trace = parents[0].trace
        self.parents, self.vjp = (), lambda _: ()
        self.cause: CutCause | None = (
            "non_differentiable" if function in notrace_primitives[VJPNode] else None
        )
        try:
            if self.cause is None:
                super().__init__(value, function, args, kwargs, argnums, parents)
        except NotImplementedError:
            if trace.is_guest:
                raise
            self.cause = "no_gradient_rule"
        if function is container_take and id(value) in trace.parameters:
            self.index = trace.parameters[id(value)]
            return
        graph, op = trace.graph, function.__name__
        self.index = graph.add(op, LOCATOR.here(), role=ROLES.get(op))
        for parent in parents:
            if self.cause:
                graph.cut(parent.index, self.index, self.cause)
            else:
                graph.connect(parent.index, self.index)
        if isinstance(value, NUMBERS):
            trace.tables.value(self.index, Health.of(value))
            self.vjp = self._observed(self.vjp)

    def _observed(self, vjp: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(cotangent: Any) -> Any:
            tables, sent = self.trace.tables, list(vjp(cotangent))
            if not isbox(cotangent):
                tables.arrived(self.index, Health.of(cotangent), Size.of(cotangent))
                for parent, part in zip(self.parents, map(densify, sent), strict=True):
                    tables.sent(
                        self.index, parent.index, Health.of(part) if isinstance(part, NUMBERS) else None
                    )
            return sent

        return run


class Trace:
    """`values` are the parameters by name. Inside a script's own gradient call, the trace `is_guest`."""

    def __init__(self, values: Mapping[str, Any], nudge: Nudge | None = None, is_guest: bool = False) -> None:
        self.graph, self.tables = Graph(), FlowBuilder()
        self.nudge, self.is_guest = nudge or (lambda _, value: value), is_guest
        self.parameters = {id(value): self.graph.add_parameter(name) for name, value in values.items()}
        for name, node in self.graph.parameters.items():
            self.tables.value(node, Health.of(values[name]))

    def call(self, function: Callable[[Any], Any], nesting: Any) -> Any:
        """Call a function on a boxed nesting of the parameters."""
        root = Node.new_root()
        root.trace, root.cause = self, None
        root.index = (
            self.parameters[id(nesting)] if id(nesting) in self.parameters else self.graph.add("nesting")
        )
        notrace_primitives[Node] = {
            each for each in notrace_primitives[VJPNode] if each.__name__ in SHAPE_ONLY
        }
        boxers = {kind: _boxer(Box.type_mappings.get(kind)) for kind in NUMBERS}
        with patch.dict(Box.type_mappings, boxers), trace_stack.new_trace() as level:
            return function(new_box(nesting, level, root))

    def make_vjp(self, function: Callable[[Any], Any], nesting: Any) -> tuple[Any, Any]:
        """As autograd's own."""
        result = self.call(function, nesting)
        self.add_term(TOTAL, result)
        if isbox(result):
            return partial(backward_pass, end_node=result._node), result._value
        warnings.warn("Output seems independent of input.", stacklevel=1)
        return lambda _: vspace(nesting).zeros(), result

    def add_term(self, name: str, term: Any) -> None:
        self.graph.terms[name] = term._node.index if isbox(term) else self.graph.add("constant")

    def backward(self, total: Any) -> None:
        backward_pass(vspace(total._value).ones(), total._node)


def _boxer(original: Any) -> Callable[[Any, int, Any], Any]:
    """Indices and masks have to stay plain, so they leave the trace. The core finds out if they matter.

    A guest must change nothing, so there every result does that autograd itself would leave plain.
    """

    def box(value: Any, level: int, node: Any) -> Any:
        if not isinstance(node, Node):
            return original(value, level, node)
        trace, graph = node.trace, node.trace.graph
        if np.asarray(value).dtype.kind in "fc" and not (trace.is_guest and node.cause):
            return original(value, level, node)
        escape = graph.escape(node.index, graph.ops[node.index], graph.locations[node.index])
        return trace.nudge(escape, value)

    return box
