"""Explaining an exception that JAX raises inside a gradient call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from gradbridge.plugin import Failure, Observation, Pulse
from gradbridge_jax import internals
from gradbridge_jax.custom_rules import holders_in
from gradbridge_jax.tracing import reasons
from gradbridge_jax.tracing.builder import Builder
from gradbridge_jax.tracing.places import Places
from gradbridge_jax.tracing.rules import Rules
from gradbridge_jax.watching.observer import Observer
from gradbridge_jax.watching.taps import GradientCall


class Failures:
    """Tells the monitor which parameters an exception concerns, and why, by where it was raised."""

    def __init__(self, observer: Observer) -> None:
        self._observer, self._monitor = observer, observer.monitor

    def in_backward_pass(self, site: GradientCall, error: Exception) -> None:
        if internals.operation_with_nan(error):
            # That operation is part of a rule. The error's cause has the stack of the forward one.
            place = self._observer.locator.of_error(error.__cause__) if error.__cause__ else None
            self._at_nan(site, Failure("backward", None, place))
        elif site.program is not None and (structure := self._observer.builder(site)).certain_failures():
            self._observer.cancel_postponed(site)
            self._monitor.raised(Observation(self._observer.parameters_of(site), structure.graph), error)
        else:
            self._in_malformed_rule(site, error)

    def _at_nan(self, site: GradientCall, failure: Failure) -> None:
        """jax_debug_nans has ended an eager step at the operation in which it was born."""
        if (parameters := self._observer.parameters_of(site)) and not internals.is_repeating_for_nan():
            gradients = {parameter.name: failure for parameter in parameters}
            self._monitor.pulse(Pulse(finite=False))
            self._monitor.observe(Observation(parameters, gradients=gradients))
            self._monitor.step()

    def _in_malformed_rule(self, site: GradientCall, error: Exception) -> None:
        """JAX names no line for a malformed rule, so each is traced alone to see which raises this error."""
        if site.program is None or not (holders := holders_in(site.program)):
            return
        with self._monitor.verifier.rerunning(holders):
            failures = Builder(self._observer.program(site), Places(), Rules()).possible_failures()
        same = {n: f for n, f in failures.items() if f"raises {type(error).__name__}" in (f.detail or "")}
        if affected := [
            parameter for parameter in self._observer.parameters_of(site) if parameter.name in same
        ]:
            self._observer.cancel_postponed(site)
            self._monitor.raised(Observation(affected, gradients=same), error)

    def in_forward_pass(self, site: GradientCall, error: Exception, refused: Any) -> None:
        """The trace ends at the error, so only the parameters behind that get a verdict."""
        if op := internals.operation_with_nan(error):
            self._at_nan(site, Failure("forward", op, self._observer.locator.of_error(error)))
            return
        structure = self._observer.builder(site)
        failures = structure.possible_failures()
        if refused is not None:
            op = "NumPy" if isinstance(error, jax.errors.TracerArrayConversionError) else "Python"
            reason = reasons.conversion(op)
            failure = Failure(reason.cause, op, Places().locator.of_error(error), reason.detail, reason.hint)
            failures = dict.fromkeys(structure.parameters_behind(refused), failure)
        if affected := [
            parameter for parameter in self._observer.parameters_of(site) if parameter.name in failures
        ]:
            self._monitor.raised(Observation(affected, gradients=failures), error)

    def in_custom_rule(self, site: GradientCall, error: Exception, operands: Sequence[Any] | None) -> None:
        """The part of a custom rule that runs in the forward pass has raised."""
        parameters, structure = self._observer.parameters_of(site), self._observer.builder(site)
        behind = {name for var in operands or () for name in structure.parameters_behind(var)}
        failure = reasons.malformed_rule(error, self._observer.locator.of_error(error))
        if affected := [p for p in parameters if p.name in behind or (operands is None and not p.frozen)]:
            self._monitor.raised(Observation(affected, gradients={p.name: failure for p in affected}), error)
