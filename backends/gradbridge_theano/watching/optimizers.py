"""The `updates` of a compiled function, read as an optimizer."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gradbridge.plugin import Health, Parameter, Update
from gradbridge_theano.evaluation.interpreter import Interpreter
from gradbridge_theano.internals import Library
from gradbridge_theano.losses import converted
from gradbridge_theano.measuring import health_of
from gradbridge_theano.parameters import Values, stored_value
from gradbridge_theano.recognition import is_free
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.places import Places
from gradbridge_theano.tracing.traversal import ordered
from gradbridge_theano.watching.formulas import Formula, formula_of, is_sum_with
from gradbridge_theano.watching.marks import gradient_names
from gradbridge_theano.watching.replay import quietly
from gradbridge_theano.watching.signature import Signature


class Buffer:
    """A shared variable that stores a gradient, or a running sum of them, for a later update."""

    def __init__(self, names: Collection[str], accumulates: bool) -> None:
        self.names, self.accumulates = names, accumulates
        self.is_unused = False
        """A gradient has been stored since the last update."""
        self.is_spent = False
        """An update has used it, and nothing has reset it since."""


class Optimizer:
    """The updates of one function."""

    def __init__(
        self, library: Library, signature: Signature, names: Mapping[Any, str], buffers: Mapping[Any, Buffer]
    ) -> None:
        self._library, self._signature, self._buffers = library, signature, buffers
        self.variables = {names[variable]: variable for variable in signature.written if variable in names}
        self.buffers = [variable for variable in signature.written if variable in buffers]
        found = {name: self._formula(name, variable) for name, variable in self.variables.items()}
        self.formulas = {name: formula for name, formula in found.items() if formula}
        places = (Places(library).of(signature.updates[self.variables[name]]) for name in self.formulas)
        self.location = next(filter(None, places), signature.location)
        self.sums = {
            name: each for name in self.formulas if (each := self._sum_applied(self.variables[name]))
        }
        """The running sum of gradients along which each parameter descends, if it does."""
        self.reused: list[str] = []
        """The parameters whose sum of gradients an earlier update had used, at the latest call."""

    def describe(self, arguments: Values) -> Update:
        with quietly():
            parameters = described(self._library, self.variables)
            return Update(parameters, self.location, self._rates(arguments), (), self.reused, self._swaps())

    def describe_stored(self, arguments: Values) -> Update:
        """For a function that applies what another has stored."""
        stored = {name: each.carrier for name, each in self.formulas.items() if each.carrier in self._buffers}
        empty = [name for name, buffer in stored.items() if health_of(stored_value(buffer)) == Health.ZERO]
        return self.describe(arguments)._replace(without_gradient=empty, reused=set(self.reused) - set(empty))

    def spend(self) -> None:
        """The function is about to be called."""
        self.reused = [name for name, buffer in self.sums.items() if buffer.is_spent]
        for buffer in self.sums.values():
            buffer.is_spent = True

    def _sum_applied(self, variable: Any) -> Buffer | None:
        """Only `p - rate * sum` counts. `q + dt * velocity` and `start - rate * sum` rightly keep theirs."""
        sums = {each: buffer.names for each, buffer in self._buffers.items() if buffer.accumulates}
        new_value = self._signature.updates[variable]
        formula = formula_of(new_value, sums.get) if sums and is_sum_with(new_value, variable) else None
        return self._buffers[formula.carrier] if formula and formula.is_negated else None

    def _formula(self, name: str, variable: Any) -> Formula | None:
        def names_of(each: Any) -> Collection[str] | None:
            return self._buffers[each].names if each in self._buffers else gradient_names(each)

        def handed_in(each: Any) -> Collection[str]:
            return [name] if is_free(each) and getattr(each.type, "ndim", 0) == variable.type.ndim > 0 else []

        new_value = self._signature.updates[variable]
        return formula_of(new_value, names_of) or formula_of(new_value, handed_in)

    def _rates(self, arguments: Values) -> dict[str, float]:
        factors = list(dict.fromkeys(each for formula in self.formulas.values() for each in formula.factors))
        replaced = set(self._signature.replaced)
        factors = [each for each in factors if replaced.isdisjoint(ordered([each]).variables)]
        inputs = {leaf: converted(leaf, arguments[leaf]) for leaf in filter(is_free, ordered(factors).leaves)}
        values = Interpreter(self._library).evaluate(factors, inputs)
        numbers = {each: float(abs(np.asarray(v).item())) for each, v in zip(factors, values, strict=True)}
        return {
            name: math.prod(numbers[each] for each in formula.factors)
            for name, formula in self.formulas.items()
            if formula.factors and all(each in numbers for each in formula.factors)
        }

    def _swaps(self) -> dict[str, str]:
        """`q + dH/dp` beside `p - dH/dq` is no mistake, so all must move in the same direction."""
        formulas = self.formulas
        applied = {name for formula in formulas.values() for name in formula.names}
        swaps = {name: min(each.names) for name, each in formulas.items() if name in applied - each.names}
        return swaps if len({formulas[name].is_negated for name in swaps}) == 1 else {}


def described(library: Library, variables: Mapping[str, Any]) -> list[Parameter]:
    return Objective({}, variables).parameters(library, {})
