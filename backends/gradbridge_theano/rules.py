"""Asking the library what one op does with a gradient, by differentiating a copy of it on its own."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from gradbridge.plugin import describe_error
from gradbridge_theano.classes import is_a, is_constant, is_continuous, is_disconnected, is_null
from gradbridge_theano.library import Library, body_of
from gradbridge_theano.operations import core_of, identity_of, read_positions
from gradbridge_theano.traversal import ordered

Positions = tuple[int, ...]
_RULE_METHODS = ("grad", "L_op", "pullback")


class Edge(NamedTuple):
    """What an op sends to one input."""

    kind: Literal["gradient", "zeros", "disconnected", "undefined", "failing"]
    outputs: frozenset[int] = frozenset()
    """Those whose cotangents the gradient is computed from."""
    gradient: Any = None
    error: str | None = None
    """What a failing rule raises."""


class Rule(NamedTuple):
    edges: dict[int, Edge]
    arguments: Sequence[Any] = ()
    """What the gradients are expressed in: the op's inputs, its outputs, then the cotangents."""


class Rules:
    """The rules of the ops in a graph. Nodes that have equal ops and types share one."""

    def __init__(self, library: Library, *, spare_user_code: bool = False) -> None:
        self.library = library
        self._spare_user_code = spare_user_code
        self._known: dict[Hashable, tuple[Rule, Any]] = {}

    def of(self, node: Any, inputs: Positions, outputs: Positions) -> Rule:
        """What `inputs` get when a gradient arrives at `outputs`."""
        key = (signature_of(node), inputs, outputs)
        if key not in self._known:
            # The op is kept because the key may hold only its id.
            self._known[key] = self._ask(node, inputs, outputs, keep_settings=False), node.op
        rule = self._known[key][0]
        if _refuses(rule) and any(map(_is_setting, node.inputs)):
            # Some rules exist only for a constant axis, or a shape whose length they can see.
            key = (node, inputs, outputs)
            if key not in self._known:
                self._known[key] = self._ask(node, inputs, outputs, keep_settings=True), node.op
            return self._known[key][0]
        return rule

    def is_user_code(self, op: Any) -> bool:
        core = core_of(op)
        return is_a(core, "FromFunctionOp") or self._user_wrote(core, ("perform", "impl", *_RULE_METHODS))

    def _ask(self, node: Any, inputs: Positions, outputs: Positions, keep_settings: bool) -> Rule:
        if self._spare_user_code and self._user_wrote(core_of(node.op), _RULE_METHODS):
            return Rule(_declared_edges(node, inputs, outputs, Edge("gradient", frozenset(outputs))))
        copy = stand_in(self.library, node, keep_settings)
        cotangents = {index: self._cotangent(copy.outputs[index]) for index in outputs}
        known = OrderedDict((copy.outputs[index], cotangent) for index, cotangent in cotangents.items())
        try:
            wrt = [copy.inputs[index] for index in inputs]
            gradients = self.library.grad(None, wrt, known_grads=known, consider_constant=copy.inputs)
        except Exception as error:
            edge = (
                Edge("undefined") if _means_no_rule(error) else Edge("failing", error=describe_error(error))
            )
            return Rule(_declared_edges(node, inputs, outputs, edge))
        edges = {
            index: _edge(gradient, cotangents) for index, gradient in zip(inputs, gradients, strict=True)
        }
        return Rule(edges, [*copy.inputs, *copy.outputs, *cotangents.values()])

    def _cotangent(self, output: Any) -> Any:
        if is_continuous(output):
            return output.type()
        return output.type.clone(dtype=self.library.config.floatX)()

    def _user_wrote(self, op: Any, methods: Sequence[str]) -> bool:
        codes = (getattr(getattr(type(op), name, None), "__code__", None) for name in methods)
        return any(self.library.locator.is_user_file(code.co_filename) for code in codes if code)


def signature_of(node: Any) -> Hashable:
    # Comparing two inner graphs would cost as much as it saves.
    op = id(node.op) if is_a(node.op, "Scan", "OpFromGraph") else identity_of(node.op)
    return op, *[variable.type for variable in node.inputs], *[variable.type for variable in node.outputs]


def stand_in(library: Library, node: Any, keep_settings: bool = False) -> Any:
    """The same op on new variables, so that the user's graph is neither walked nor marked."""
    inputs = [old if keep_settings and _is_setting(old) else old.type() for old in node.inputs]
    return library.Apply(node.op, inputs, [old.type() for old in node.outputs])


def _is_setting(variable: Any) -> bool:
    return is_constant(variable) or not is_continuous(variable)


def _refuses(rule: Rule) -> bool:
    return any(edge.kind in ("undefined", "failing") for edge in rule.edges.values())


def _means_no_rule(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or is_a(error, "MethodNotDefined", "NullTypeGradError")


def _declared_edges(node: Any, inputs: Positions, outputs: Positions, edge: Edge) -> dict[int, Edge]:
    """`edge` for each input that the op says is connected to one of `outputs`."""
    try:
        pattern = node.op.connection_pattern(node)
        connected = {index for index in inputs if any(pattern[index][output] for output in outputs)}
    except Exception:  # Most ops declare nothing, and a scan's declaration fails along with its rule.
        connected = set(inputs)
    return {index: edge if index in connected else Edge("disconnected") for index in inputs}


def _edge(gradient: Any, cotangents: dict[int, Any]) -> Edge:
    if is_null(gradient):
        return Edge("undefined")
    if is_disconnected(gradient):
        return Edge("disconnected")
    read = _values_behind([gradient])
    outputs = frozenset(index for index, cotangent in cotangents.items() if cotangent in read)
    return Edge("gradient", outputs, gradient) if outputs else Edge("zeros")


def _values_behind(results: Sequence[Any]) -> set[Any]:
    """The variables whose values go into `results`. The argument of zeros_like is not among them."""
    read = set(results)
    for node in reversed(ordered(results).nodes):
        if wanted := [output.index for output in node.outputs if output in read]:
            body = body_of(node.op)
            if body is None or body.loop:
                read.update(node.inputs[index] for index in read_positions(node))
            else:
                inner = _values_behind([body.outputs[index] for index in wanted])
                read.update(
                    outer for outer, own in zip(node.inputs, body.inputs, strict=True) if own in inner
                )
    return read
