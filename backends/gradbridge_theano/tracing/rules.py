"""Asking the library what one op does with a gradient, by differentiating a copy of it on its own."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from gradbridge.debug import log_answer, may_raise
from gradbridge.plugin import describe_error
from gradbridge_theano.internals import Library, body_of
from gradbridge_theano.recognition import (
    is_a,
    is_constant,
    is_continuous,
    is_disconnected,
    is_null,
    is_sparse,
)
from gradbridge_theano.tracing.operations import core_of, has_custom_rule, identity_of, read_positions
from gradbridge_theano.tracing.traversal import ordered

Positions = tuple[int, ...]
RULE_METHODS = ("grad", "L_op", "pullback")
# The time that `grad` takes grows with the square of an op's inputs, and a loss may sum thousands.
_WIDE = 64
_OTHER = -1
"""Marks a value that is no cotangent."""


class Edge(NamedTuple):
    """What an op sends to one input."""

    kind: Literal["gradient", "zeros", "disconnected", "undefined", "failing"]
    outputs: frozenset[int] = frozenset()
    """The outputs whose cotangents the gradient is computed from."""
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
        return is_a(core, "FromFunctionOp") or self._user_wrote(core, ("perform", "impl", *RULE_METHODS))

    def _ask(self, node: Any, inputs: Positions, outputs: Positions, keep_settings: bool) -> Rule:
        if self._spare_user_code and self._user_wrote(core_of(node.op), RULE_METHODS):
            return Rule(_declared_edges(node, inputs, outputs, Edge("gradient", frozenset(outputs))))
        copy = stand_in(self.library, node, keep_settings)
        cotangents = {index: self._cotangent(copy.outputs[index]) for index in outputs}
        try:
            gradients = self._differentiate(copy, inputs, cotangents)
        except Exception as error:
            log_answer(f"the rule of {node.op} counts as missing or failing")
            edge = (
                Edge("undefined") if _means_no_rule(error) else Edge("failing", error=describe_error(error))
            )
            return Rule(_declared_edges(node, inputs, outputs, edge))
        marks = dict.fromkeys([*copy.inputs, *copy.outputs], frozenset([_OTHER]))
        marks |= {cotangent: frozenset([index]) for index, cotangent in cotangents.items()}
        found = zip(inputs, gradients, _sources(gradients, marks), strict=True)
        edges = {
            index: _edge(each, sources, outputs, has_custom_rule(node.op)) for index, each, sources in found
        }
        return Rule(edges, [*copy.inputs, *copy.outputs, *cotangents.values()])

    def _differentiate(self, node: Any, inputs: Positions, cotangents: dict[int, Any]) -> list[Any]:
        if len(node.inputs) > _WIDE and is_a(core_of(node.op), "Add", "MakeVector", "Join"):
            gradients = self.library.pull_back(node, list(cotangents.values()))
            return [gradients[index] for index in inputs]
        known = OrderedDict((node.outputs[index], cotangent) for index, cotangent in cotangents.items())
        wrt = [node.inputs[index] for index in inputs]
        return self.library.grad(None, wrt, known_grads=known, consider_constant=node.inputs)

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
    connected = set(inputs)
    if hasattr(node.op, "connection_pattern"):
        # A scan's declaration fails along with its rule.
        with may_raise(f"asking {node.op} which inputs it connects"):
            pattern = node.op.connection_pattern(node)
            connected = {index for index in inputs if any(pattern[index][output] for output in outputs)}
    return {index: edge if index in connected else Edge("disconnected") for index in inputs}


def _edge(gradient: Any, sources: frozenset[int], outputs: Positions, is_custom: bool) -> Edge:
    if is_null(gradient):
        return Edge("undefined")
    if is_disconnected(gradient):
        return Edge("disconnected")
    if sources == {_OTHER} and is_custom:  # A rule that forgets its cotangent still gives something.
        return Edge("gradient", frozenset(outputs), gradient)
    return Edge("gradient", sources - {_OTHER}, gradient) if sources - {_OTHER} else Edge("zeros")


def _sources(results: Sequence[Any], known: dict[Any, frozenset[int]]) -> list[frozenset[int]]:
    """The union of `known` over the variables whose values go into each result. zeros_like(x) has none."""
    order = ordered(results, known)
    for leaf in order.leaves:
        has_value = is_continuous(leaf) and (not is_constant(leaf) or is_sparse(leaf) or leaf.data.any())
        known[leaf] = frozenset([_OTHER] if has_value else [])
    for node in order.nodes:
        body = body_of(node.op)
        if body is None or body.loop:
            union = frozenset[int]().union(*(known[node.inputs[index]] for index in read_positions(node)))
            known.update(dict.fromkeys(node.outputs, union))
        else:
            inner = {own: known[outer] for own, outer in zip(body.inputs, node.inputs, strict=True)}
            known.update(zip(node.outputs, _sources(body.outputs, inner), strict=True))
    return [known[result] for result in results]
