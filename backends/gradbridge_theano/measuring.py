"""The loss and the gradients on given values, as a compiled function would give them."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradbridge.plugin import Failure, Flow, Gradient, Gradients, exact_norm
from gradbridge_theano.classes import is_disconnected, is_null
from gradbridge_theano.flow import UnrollingTape, observed_flow
from gradbridge_theano.interpreter import Failed, Interpreter, NeedsCompilerError
from gradbridge_theano.objective import Objective, Values, total_of
from gradbridge_theano.places import Places
from gradbridge_theano.rules import Rules
from gradbridge_theano.tape import SILENT, Tape

_UNCONFIRMED = (
    "Zeros and NaNs were measured on the graph as written, since the library could not rewrite it. "
    "A compiled function may avoid some of them."
)


class Measurement:
    """Measures the graph as it is written, and checks any zero or NaN again after the library's rewrites.

    Those replace log(sigmoid(x)) and the like by stable forms, but lose track of source lines.
    """

    def __init__(self, interpreter: Interpreter, rules: Rules, objective: Objective, values: Values) -> None:
        self.caveats: list[str] = []
        self._interpreter, self._objective, self._values = interpreter, objective, values
        self._setting = interpreter, rules, objective, values
        self._tape = Tape(*self._setting)
        self._library = interpreter.library

    @cached_property
    def losses(self) -> Mapping[str, float] | None:
        """None if the graph cannot be evaluated without a compiler."""
        try:
            with self._interpreter.running():
                self._tape.forward()
        except NeedsCompilerError as error:
            return self._give_up(error)
        for output in self._objective.outputs:
            if isinstance(failed := self._tape.cells[output].value, Failed):
                raise self._with_place(failed)
        terms = {
            name: term for name, term in self._objective.terms.items() if term not in self._objective.known
        }
        losses = {name: _number(self._tape.cells[term].value) for name, term in terms.items()}
        if all(map(math.isfinite, losses.values())):
            return losses
        try:
            return dict(zip(terms, map(_number, self._stable(list(terms.values()))), strict=True))
        except Exception:
            self.caveats.append(_UNCONFIRMED)
            return losses

    def gradients(self) -> Gradients | None:
        if self.losses is None:
            return None
        try:
            with self._interpreter.running():
                for _ in self._tape.backward():
                    pass
        except NeedsCompilerError as error:
            return self._give_up(error)
        cells, found = self._tape.cells, {}
        for name, variable in self._objective.trainable.items():
            gradient = cells[variable].gradient if variable in cells else None
            if gradient is not None and gradient is not SILENT:
                found[name] = gradient if isinstance(gradient, Failure) else summary(gradient)
        cells.clear()
        suspects = [n for n, g in found.items() if isinstance(g, Gradient) and not 0 < g.norm < math.inf]
        failures = [n for n, g in found.items() if isinstance(g, Failure) and g.cause == "backward_failed"]
        if (confirmed := self._rewritten_gradients(suspects)) is None:
            self.caveats.append(_UNCONFIRMED)
        return {**found, **(confirmed or {}), **(self._rewritten_gradients(failures) or {})}

    def flow(self) -> Flow | None:
        if self.losses is None:
            return None
        with self._interpreter.running():
            return observed_flow(UnrollingTape(*self._setting))

    def _rewritten_gradients(self, names: Sequence[str]) -> dict[str, Gradient] | None:
        if not names:
            return {}
        objective = self._objective
        costs = [term for term in objective.terms.values() if term not in objective.known]
        try:
            with self._library.without_test_values():
                cost = total_of(costs) if costs else None
            gradients = self._library.grad(
                cost,
                [objective.variables[name] for name in names],
                consider_constant=list(objective.held),
                known_grads=OrderedDict(objective.known),
            )
            pairs = zip(names, gradients, strict=True)
            defined = {name: each for name, each in pairs if not is_null(each) and not is_disconnected(each)}
            return dict(zip(defined, map(summary, self._stable(list(defined.values()))), strict=True))
        except Exception:
            return None

    def _stable(self, outputs: Sequence[Any]) -> list[Any]:
        return Interpreter(self._library, rewrite=True).evaluate(outputs, self._values)

    def _give_up(self, error: NeedsCompilerError) -> None:
        self.caveats.append(f"No values were computed, since {error} has no Python implementation.")

    def _with_place(self, failed: Failed) -> Exception:
        place = failed.node and Places(self._library).of(failed.node.outputs[0])
        if place and hasattr(failed.error, "add_note"):
            failed.error.add_note(f"Raised by {failed.node.op}, which was added to the graph at {place}.")
        return failed.error


def summary(gradient: Any) -> Gradient:
    if not hasattr(gradient, "nnz"):
        return Gradient(_norm(gradient))
    summed = gradient.tocsr(copy=True) if gradient.format != "csc" else gradient.copy()
    summed.sum_duplicates()
    return Gradient(_norm(summed.data), "sparse", summed.nnz < gradient.nnz)


def _norm(values: Any) -> float:
    with np.errstate(all="ignore"):
        norm = float(np.linalg.norm(np.ravel(values)))
    return norm if 1e-10 < norm < 1e10 else exact_norm(values)


def _number(value: Any) -> float:
    return float(np.real(np.asarray(value).item()))
