"""Finding the ops whose gradient the user wrote, and calling each alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from gradbridge.plugin import Application, CustomRule, Location, UnverifiableError, Verifier, users_definition
from gradbridge_theano.evaluation.interpreter import Interpreter, Kernel, checked
from gradbridge_theano.internals import Library, body_of, gradient_overrides, is_transparent, wrapped_function
from gradbridge_theano.parameters import Values
from gradbridge_theano.recognition import is_continuous
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.operations import core_of, name_of
from gradbridge_theano.tracing.places import Places
from gradbridge_theano.tracing.rules import RULE_METHODS, Rules, signature_of
from gradbridge_theano.tracing.traversal import ordered

_ITERATIONS = 2
"""A rule in a scan is judged on its second iteration, since the first often starts from zeros."""


class _Use(NamedTuple):
    node: Any
    rule: CustomRule
    live: tuple[int, ...]
    outputs: tuple[int, ...]
    """The outputs that a gradient arrives at."""
    is_inner: bool


class UsersRules:
    """The hand-written rules through which an objective passes a gradient to a parameter."""

    def __init__(self, verifier: Verifier, library: Library, objective: Objective) -> None:
        self._verifier, self._objective = verifier, objective
        self._rules = Rules(library, spare_user_code=not verifier.enabled)
        finder, nodes = _Finder(library, self._rules), ordered(objective.outputs).nodes
        self._holders = holders_of(users_nodes(self._rules, nodes))
        self._uses: list[_Use] = []
        if finder.holds_rules(nodes):
            ends, live = list(objective.terms.values()), set(objective.trainable.values())
            with verifier.rerunning(self._holders if verifier.enabled else ()):
                self._uses = finder.uses(ends, list(objective.held), live, Places(library), False)

    def offer(self, values: Values | None) -> None:
        """`values` are those of the free inputs, and of shared variables that may have changed since."""
        inner = cache(partial(_inner_arguments, self._rules.library, self._objective, values))
        for use in self._uses:
            application = partial(_Application, self._rules, use, values, inner, self._holders)
            self._verifier.offer(use.rule, None if values is None else application)


def users_nodes(rules: Rules, nodes: Sequence[Any]) -> Iterator[Any]:
    """The nodes whose op runs the user's Python, at any depth."""
    for node in nodes:
        if rules.is_user_code(node.op):
            yield node
        if body := body_of(core_of(node.op)):
            yield from users_nodes(rules, ordered(body.outputs, body.inputs).nodes)


def holders_of(nodes: Iterable[Any]) -> list[object]:
    ops = [core_of(node.op) for node in nodes]
    return [*ops, *map(wrapped_function, ops)]


class _Finder:
    def __init__(self, library: Library, rules: Rules) -> None:
        self._library, self.rules = library, rules

    def holds_rules(self, nodes: Sequence[Any]) -> bool:
        bodies = (body_of(core_of(node.op)) for node in nodes)
        return any(self._definition(node.op) for node in nodes) or any(
            self.holds_rules(ordered(body.outputs, body.inputs).nodes) for body in bodies if body
        )

    def uses(
        self, outputs: Sequence[Any], inputs: Sequence[Any], live: set[Any], places: Places, is_inner: bool
    ) -> list[_Use]:
        """`live` variables may pass a gradient on to a parameter."""
        found: list[_Use] = []
        needed = set(outputs)
        for node, passing in reversed(list(self._passing(ordered(outputs, inputs).nodes, live, is_inner))):
            arriving = tuple(i for i, out in enumerate(node.outputs) if out in needed and is_continuous(out))
            if not arriving:
                continue
            needed.update(node.inputs[index] for index in passing)
            output, body = node.outputs[0], body_of(core_of(node.op))
            if location := self._definition(node.op):
                names = tuple(_input_name(node, index) for index in passing)
                rule = CustomRule(name_of(node.op, output), location, places.of(output), names)
                found.insert(0, _Use(node, rule, passing, arriving, is_inner))
            elif body and is_transparent(core_of(node.op)) and self.holds_rules([node]):
                floats = set(filter(is_continuous, body.inputs))
                found[:0] = self.uses(body.outputs, body.inputs, floats, places.inside(output, body), True)
        return found

    def _passing(
        self, nodes: Sequence[Any], live: set[Any], is_inner: bool
    ) -> Iterator[tuple[Any, tuple[int, ...]]]:
        """Each node with the inputs to which it should pass gradient. Adds its outputs to `live`."""
        for node in nodes:
            given = tuple(index for index, variable in enumerate(node.inputs) if variable in live)
            floats = tuple(index for index, variable in enumerate(node.outputs) if is_continuous(variable))
            if given and floats and (self._definition(node.op) or not body_of(core_of(node.op))):
                edges = self.rules.of(node, given, floats).edges
                # In a body, data cannot be told from parameters, so a rule may give zeros to any input.
                is_owed = self._definition(node.op) and not is_inner
                kinds = ("gradient", "zeros", "disconnected") if is_owed else ("gradient",)
                given = tuple(index for index in given if edges[index].kind in kinds)
            if given and floats:
                live.update(node.outputs[index] for index in floats)
                yield node, given

    def _definition(self, op: Any) -> Location | None:
        core = core_of(op)
        functions = [*(getattr(type(core), name, None) for name in RULE_METHODS), *gradient_overrides(core)]
        places = (users_definition(function, self._library.locator) for function in functions if function)
        return next(filter(None, places), None)


def _input_name(node: Any, index: int) -> str:
    own = list(inspect.signature(core_of(node.op).make_node).parameters.values())
    is_named = len(own) == len(node.inputs) and own[index].kind == own[index].POSITIONAL_OR_KEYWORD
    return own[index].name if is_named else str(node.inputs[index].name or f"argument {index + 1}")


class _Spy(Interpreter):
    """Notes what each op in a body is called with."""

    def __init__(self, library: Library) -> None:
        super().__init__(library)
        self.calls: dict[Hashable, list[list[Any]]] = {}

    def _make_kernel(self, node: Any) -> Kernel:
        kernel, calls = super()._make_kernel(node), self.calls.setdefault(signature_of(node), [])

        def noting(arguments: list[Any]) -> list[Any]:
            if len(calls) < _ITERATIONS:
                calls.append(arguments)
            return kernel(arguments)

        return noting


def _inner_arguments(
    library: Library, objective: Objective, values: Values | None
) -> dict[Hashable, list[list[Any]]]:
    spy = _Spy(library)
    spy.evaluate(objective.outputs, values)
    return spy.calls


class _Application(Application):
    def __init__(
        self, rules: Rules, use: _Use, fed: Values | None, inner: Callable[[], Any], holders: Sequence[object]
    ) -> None:
        self._use, self._fed, self._inner, self.holders = use, fed, inner, holders
        self._interpreter = interpreter = Interpreter(rules.library)
        node = use.node
        rule = rules.of(node, use.live, use.outputs)
        if not rule.arguments:
            raise UnverifiableError("its gradient cannot be built")
        inputs, results = rule.arguments[: len(node.inputs)], rule.arguments[len(node.inputs) :]
        self._gradients = [rule.edges[index].gradient for index in use.live]
        self._forward = interpreter.program(inputs, [results[index] for index in use.outputs])
        given = [gradient for gradient in self._gradients if gradient is not None]
        self._backward = interpreter.program([*inputs, *results[len(node.outputs) :]], given)

    @cached_property
    def _arguments(self) -> list[Any]:
        node = self._use.node
        if not self._use.is_inner:
            return self._interpreter.evaluate(node.inputs, self._fed)
        if not (calls := self._inner().get(signature_of(node))):
            raise UnverifiableError("its inputs were not seen")
        return list(calls[-1])

    @cached_property
    def values(self) -> Sequence[Any]:  # type: ignore[override]
        values = [np.asarray(self._arguments[index]) for index in self._use.live]
        if any(value.dtype == object for value in values):
            raise UnverifiableError("an input is sparse")
        if any(value.dtype == np.float16 for value in values):
            raise UnverifiableError.half_precision()
        return values

    def forward(self, values: Sequence[Any]) -> list[Any]:
        return self._run(self._forward, values, ())

    def backward(self, values: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        found = iter(self._run(self._backward, values, upstream))
        return [None if gradient is None else next(found) for gradient in self._gradients]

    def _run(self, program: Any, values: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        arguments = list(self._arguments)
        for index, value, own in zip(self._use.live, values, self.values, strict=True):
            if value.dtype != own.dtype:
                raise NotImplementedError("The types in a graph are fixed.")
            arguments[index] = value
        with self._interpreter.running():
            return list(map(checked, self._interpreter.run(program, [*arguments, *upstream])))
