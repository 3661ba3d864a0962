"""Finding the costs and the results of watched `grad` calls again, in the graph of a function.

A mark is an attribute of a variable's tag, so it survives cloning. It holds nothing but numbers and text,
since the script may pickle the graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from gradbridge_theano.internals import body_of
from gradbridge_theano.recognition import is_constant, library_of
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.operations import read_positions
from gradbridge_theano.tracing.traversal import ordered

_serials = itertools.count()


class Marks:
    def __init__(self) -> None:
        self._originals: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._gradients: WeakKeyDictionary[Any, list[Objective]] = WeakKeyDictionary()
        self._derivatives: WeakKeyDictionary[Any, list[Objective]] = WeakKeyDictionary()
        self.costs: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        """Each with the variables for which its gradient was asked."""

    def add_gradients(self, objective: Objective, gradients: Mapping[str, Any]) -> None:
        """A function that computes any of these is measured for all, so one that it drops is noticed."""
        for cost in objective.terms.values():
            if cost not in objective.known:
                self._mark(cost).gradbridge_cost = True
                self.costs.setdefault(cost, {}).update(objective.variables)
        for name, gradient in gradients.items():
            if library_of(gradient):
                self._mark(gradient).gradbridge_gradient = (*(gradient_names(gradient) or ()), name)
                self._gradients.setdefault(gradient, []).append(objective)

    def add_derivatives(self, objective: Objective | None, results: Iterable[Any]) -> None:
        """Results that train nothing by themselves, such as a Jacobian."""
        for result in filter(library_of, results):
            self._mark(result).gradbridge_gradient = gradient_names(result) or ()
            self._derivatives.setdefault(result, []).extend([objective] if objective else [])

    def objectives(self, gradients: Iterable[Any]) -> list[Objective]:
        return _merged(own for each in gradients for own in self._gradients.get(self._original(each), ()))

    def derivatives(self, results: Iterable[Any]) -> list[Objective]:
        return _merged(own for each in results for own in self._derivatives.get(self._original(each), ()))

    def substitutions(self, variables: Iterable[Any]) -> dict[Any, Any]:
        """What was put in the place of what, where these are copies of marked variables."""
        pairs = [(self._original(variable), variable) for variable in variables]
        found, seen = {}, set()
        for old, new in pairs:
            if old is new or old in seen or is_constant(old):
                continue
            seen.add(old)
            if old.owner and new.owner and _is_alike(old.owner, new.owner):
                pairs += zip(old.owner.inputs, new.owner.inputs, strict=True)
            else:
                found[old] = new
        return found

    def _mark(self, variable: Any) -> Any:
        if self._originals.get(getattr(variable.tag, "gradbridge_serial", -1)) is not variable:
            variable.tag.gradbridge_serial = next(_serials)
            self._originals[variable.tag.gradbridge_serial] = variable
        return variable.tag

    def _original(self, variable: Any) -> Any:
        return self._originals.get(getattr(variable.tag, "gradbridge_serial", -1), variable)


def gradient_names(variable: Any) -> Sequence[str] | None:
    """The parameters whose gradient a variable is. None unless `grad` or the like has made it."""
    return getattr(variable.tag, "gradbridge_gradient", None)


def is_cost(variable: Any) -> bool:
    return hasattr(variable.tag, "gradbridge_cost")


def sources(variable: Any) -> list[Any]:
    """What a variable is computed from, up to a mark. A gradient inside a cost is part of that cost."""
    if variable.owner is None or is_cost(variable) or gradient_names(variable) is not None:
        return []
    return [variable.owner.inputs[index] for index in read_positions(variable.owner)]


def up_to_marks(results: Iterable[Any]) -> list[Any]:
    found = list(dict.fromkeys(results))
    seen = set(found)
    for variable in found:
        new = [source for source in dict.fromkeys(sources(variable)) if source not in seen]
        seen.update(new)
        found += new
    return found


def gradients_in_bodies(variables: Iterable[Any]) -> Iterator[Any]:
    """The gradients inside the scans that compute these variables."""
    nodes = list({variable.owner: None for variable in variables if sources(variable)})
    for node in nodes:
        if body := body_of(node.op):
            order = ordered(body.outputs, body.inputs)
            tagged = order.variables if body.originals is None else body.originals.values()
            yield from (each for each in tagged if gradient_names(each) is not None)
            nodes += order.nodes


def _is_alike(old: Any, new: Any) -> bool:
    return type(old.op) is type(new.op) and len(old.inputs) == len(new.inputs)


def _merged(objectives: Iterable[Objective]) -> list[Objective]:
    """One objective for each cost, though scripts often call `grad` once for each parameter."""
    merged: dict[object, tuple[Objective, dict[str, Any]]] = {}
    for objective in {id(each): each for each in objectives}.values():
        key = (*objective.outputs, None, *objective.held)
        merged.setdefault(key, (objective, {}))[1].update(objective.variables)
    return [replace(objective, variables=variables) for objective, variables in merged.values()]
