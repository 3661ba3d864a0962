"""The calls of a compiled function that computes watched gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gradbridge.plugin import Observation, Pulse, Replayable, Update
from gradbridge_theano.measuring import bytes_of, is_finite, is_same, level_of, number_of
from gradbridge_theano.parameters import Values, stored_value
from gradbridge_theano.recognition import is_a, is_shared
from gradbridge_theano.tracing.operations import core_of
from gradbridge_theano.watching.formulas import formula_of
from gradbridge_theano.watching.marks import gradient_names, is_cost, sources, up_to_marks
from gradbridge_theano.watching.optimizers import Optimizer
from gradbridge_theano.watching.replay import UNCHECKED, Replay, weights_of
from gradbridge_theano.watching.signature import Signature, output_at


class CompiledStep:
    """What all calls of one function share."""

    def __init__(self, signature: Signature, replay: Replay, optimizer: Optimizer, is_opaque: bool) -> None:
        self.signature, self.replay, self.optimizer = signature, replay, optimizer
        self.is_opaque = is_opaque
        """Its gradients are out of reach, as inside a scan. The replay then computes only the new weights."""
        self.parameters = {v: n for objective in replay.objectives for n, v in objective.variables.items()}
        outputs = signature.outputs.items()
        self.costs = [key for key, output in outputs if is_cost(output)]
        # Any other output may be NaN in a healthy run, as a precision of 0 / 0 is.
        self._results = [key for key, output in outputs if formula_of(output, gradient_names)]
        direct = ((key, gradient_names(signature.outputs[key])) for key in self._results)
        self._returned = {min(names): key for key, names in direct if names and len(names) == 1}
        self._written = list(optimizer.variables.values()) or optimizer.buffers
        is_mutable = any(getattr(each, "mutable", False) for each in signature.inputs)
        self.keeps_inputs = not is_mutable and set(replay.state).isdisjoint(signature.updates)
        after_marks = (each.owner for each in up_to_marks(signature.updates.values()) if sources(each))
        self.is_guarded = any(is_a(core_of(node.op), "IsNan", "IsInf") for node in after_marks)
        self.is_new = True
        self.has_started = self.has_been_finite = False
        places = [objective.location for objective in replay.objectives]
        self.is_sampled = any(place and place.library for place in places) and not any(
            map(is_shared, self.parameters)
        )
        """Whether a library chooses the points at which to evaluate it, as a sampler does."""

    def pulse(self, result: Any) -> Pulse:
        losses = [output_at(result, key) for key in self.costs]
        gradients = {key: level_of(output_at(result, key)) for key in self._results}
        level = sum(level_of(stored_value(each)) for each in self._written)
        finite = all(map(is_finite, (*losses, *gradients.values(), level)))
        loss = number_of(losses[0]) if len(losses) == 1 else None
        norms = {name: gradients[key] for name, key in self._returned.items()}
        return Pulse(finite, loss, norms or None, level=level)


class Call(Replayable):
    def __init__(self, step: CompiledStep, arguments: Values, changing: Collection[Any]) -> None:
        self.function = self._step = step
        self._arguments = arguments
        self._changing = {each for each in step.replay.state if each in step.parameters or each in changing}
        self.keeps_inputs, self.is_guarded = step.keeps_inputs, step.is_guarded
        self.updates = int(bool(step.optimizer.variables))
        self.size = sum(map(bytes_of, (*arguments.values(), *map(stored_value, self._changing))))
        self._results: list[Any] = []
        """Holds the function's result until the pulse is taken."""
        self._saved: Values = {}
        self._is_finite, self._has_raised = True, False

    def run(self, function: Callable[[], Any]) -> Any:
        try:
            self._results.append(result := function())
        except Exception:
            # A function stores its updates last, so the shared variables still have their old values.
            self._has_raised = self.keeps_inputs = True
            raise
        return result

    def may_be_check(self, error: Exception) -> bool:
        """An op, an assertion or NanGuardMode may reject a NaN, each with an error of its own kind."""
        return True

    def save(self) -> object:
        # The script may fill the same array with the next batch.
        arguments = {variable: copy.copy(value) for variable, value in self._arguments.items()}
        self._saved = arguments | self._step.replay.state_now(self._changing)
        return self._saved

    @property
    def _inputs(self) -> Values:
        return self._saved or {**self._arguments, **self._step.replay.state_now()}

    def measure(self, saved: Any, wanted: Sequence[int]) -> Iterable[Observation]:
        step, known = self._step, self._inputs
        if self._has_raised:
            return step.replay.observe_nonfinite(known)
        if not step.is_opaque:
            return step.replay.observe(known)
        optimizer = step.optimizer
        seen = Observation([], caveats=[UNCHECKED.format("its gradient lies in a scan or in a copy")])
        if not self._is_finite:
            seen = next(
                (replace(each, graph=None, gradients=None) for each in step.replay.observe(known)), seen
            )
        return [replace(seen, weights=weights_of(optimizer.variables, known) or None)]

    def pulse(self) -> Pulse | None:
        if not self._results:
            return None
        pulse = self._step.pulse(self._results.pop())
        self._is_finite = pulse.finite
        written = [each for each in self._step.optimizer.variables.values() if each in self._saved]
        self.was_skipped = bool(written) and all(is_same(self._saved[v], stored_value(v)) for v in written)
        return pulse

    def describe_updates(self) -> Iterable[Update]:
        return [self._step.optimizer.describe(self._arguments)] if self.updates else []
