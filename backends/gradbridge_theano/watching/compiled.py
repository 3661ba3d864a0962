"""The calls of a compiled function that computes watched gradients.

The function itself is left exactly as the script compiled it. Its gradients are measured by replaying
the call on the side: once at first, and again whenever a cheap look at its results shows a change.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradbridge.plugin import Gradient, Monitor, Observation, describe_error, leaves, log_fallback
from gradbridge_theano.evaluation.interpreter import Interpreter
from gradbridge_theano.evaluation.measurement import Measurement
from gradbridge_theano.internals import body_of
from gradbridge_theano.losses import converted
from gradbridge_theano.parameters import stored_value
from gradbridge_theano.recognition import is_shared
from gradbridge_theano.tracing.builder import Builder
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.operations import core_of, name_of
from gradbridge_theano.tracing.rules import Rules
from gradbridge_theano.tracing.traversal import ordered

# Enough for the monitor to tell a lasting NaN from a passing one.
_REPLAYS_OF_NAN = 4


class Signature(NamedTuple):
    """What a function was compiled from."""

    inputs: Sequence[Any]
    givens: Mapping[Any, Any]
    updated: Collection[Any]


class CompiledStep:
    def __init__(self, rules: Rules, objectives: Sequence[Objective], signature: Signature) -> None:
        self._rules, self._objectives, self._signature = rules, objectives, signature
        outputs = [output for objective in objectives for output in objective.outputs]
        order = ordered([*outputs, *signature.givens.values()])
        self._state = [leaf for leaf in order.leaves if is_shared(leaf) and leaf in signature.updated]
        self._parameters = {n: v for objective in objectives for n, v in objective.trainable.items()}
        self._obstacle = _obstacle(rules, order.nodes, signature)
        self._calls = self._replayed_at = self._nan_replays = 0
        self._stalled_before: set[str] = set()
        self._trained: set[str] = set()
        self.zeros: set[str] = set()
        """The parameters that have had nothing but zeros. A rare batch may train them on any call."""
        self.is_new = True

    def snapshot(self) -> dict[Any, Any]:
        """What the call is about to overwrite."""
        self._calls += 1
        return {} if self._obstacle else {each: copy.deepcopy(stored_value(each)) for each in self._state}

    def review(self, monitor: Monitor, before: dict[Any, Any], args: Any, options: Any, result: Any) -> None:
        is_due = self.is_new or (not self._obstacle and self._has_changed(monitor, before, result))
        self.is_new = False
        if not is_due:
            return
        self._replayed_at = self._calls
        if not self._obstacle:
            try:
                self._replay(monitor, self._values(before, args, options))
            except Exception as error:
                log_fallback("a compiled function is no longer replayed")
                self._obstacle = f"evaluating it without a compiler raises {describe_error(error)}"
        if self._obstacle:
            self.zeros.clear()
            caveat = f"Zeros and NaNs were not checked in a compiled function, since {self._obstacle}."
            monitor.observe(Observation([], caveats=[caveat]))

    def _has_changed(self, monitor: Monitor, before: dict[Any, Any], result: Any) -> bool:
        stalled = {
            name
            for name, variable in self._parameters.items()
            if isinstance(before.get(variable), np.ndarray)
            and np.array_equal(before[variable], stored_value(variable))
        }
        is_news = bool(stalled - self._stalled_before or (self.zeros & self._stalled_before) - stalled)
        self._stalled_before |= stalled
        written = [*(leaf for _, leaf in leaves(result)), *map(stored_value, self._signature.updated)]
        if not all(map(_is_finite, written)):
            self._nan_replays += 1
            return self._nan_replays <= _REPLAYS_OF_NAN
        has_recovered, self._nan_replays = self._nan_replays > 0, 0
        # Weight decay moves a parameter whose gradient is zero, so those are replayed ever more rarely.
        is_overdue = bool(self.zeros) and (monitor.tracing or self._calls >= 1.5 * self._replayed_at)
        return is_news or has_recovered or is_overdue

    def _values(
        self, before: dict[Any, Any], args: Sequence[Any], options: Mapping[str, Any]
    ) -> dict[Any, Any]:
        values = dict(before)
        for position, each in enumerate(self._signature.inputs):
            variable = getattr(each, "variable", each)
            given = (
                args[position]
                if position < len(args)
                else options.get(each.name, getattr(each, "value", None))
            )
            values[variable] = converted(variable, given)
        givens = self._signature.givens
        computed = Interpreter(self._rules.library).evaluate(list(givens.values()), values)
        return values | dict(zip(givens, computed, strict=True))

    def _replay(self, monitor: Monitor, values: dict[Any, Any]) -> None:
        library = self._rules.library
        for objective in self._objectives:
            measurement = Measurement(Interpreter(library), self._rules, objective, values)
            gradients = measurement.gradients()
            for name, gradient in (gradients or {}).items():
                if isinstance(gradient, Gradient):
                    (self._trained if gradient.norm else self.zeros).add(name)
                    self._nan_replays = max(self._nan_replays, not math.isfinite(gradient.norm))
            parameters = objective.parameters(library, values)
            graph = Builder(self._rules, objective, measured=True).graph
            losses, caveats = measurement.losses, measurement.caveats
            monitor.observe(Observation(parameters, graph, losses, gradients, measurement.flow, caveats))
        self.zeros -= self._trained


def _obstacle(rules: Rules, nodes: Sequence[Any], signature: Signature) -> str | None:
    """Why a call cannot be replayed."""
    if any(variable.owner is not None for variable in signature.givens):
        return "its givens replace a computed variable"
    pending = list(nodes)
    for node in pending:
        if rules.is_user_code(node.op):
            return f"that would run your op {name_of(node.op, node.outputs[0])} a second time"
        if body := body_of(core_of(node.op)):
            pending += ordered(body.outputs, body.inputs).nodes
    return None


def _is_finite(value: Any) -> bool:
    array = value.data if hasattr(value, "nnz") else value
    return not isinstance(array, np.ndarray) or array.dtype.kind != "f" or bool(np.isfinite(array).all())
