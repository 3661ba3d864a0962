"""Measuring one call of a compiled function on the side. The function stays as the script compiled it."""

from __future__ import annotations

import copy
import threading
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from gradbridge.plugin import Flow, Observation, Pause, Weight
from gradbridge_theano.evaluation.interpreter import Interpreter
from gradbridge_theano.evaluation.measurement import Measurement
from gradbridge_theano.internals import Library, body_of
from gradbridge_theano.measuring import weight_of
from gradbridge_theano.parameters import Values, stored_value
from gradbridge_theano.recognition import is_shared
from gradbridge_theano.tracing.builder import Builder
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.operations import core_of, name_of
from gradbridge_theano.tracing.rules import Rules
from gradbridge_theano.tracing.traversal import ordered
from gradbridge_theano.watching.signature import Signature

UNCHECKED = "Zeros and NaNs were not checked in a compiled function, since {}."
own_work = Pause()


class Replay:
    def __init__(
        self, library: Library, objectives: Sequence[Objective], signature: Signature, *, verify: bool = False
    ) -> None:
        self.objectives, self._signature, self._verify = objectives, signature, verify
        self._rules, self._interpreter = Rules(library), Interpreter(library)
        self._lock = threading.RLock()
        outputs = [output for objective in objectives for output in objective.outputs]
        parameters = [variable for objective in objectives for variable in objective.variables.values()]
        givens = [value for each in signature.givens for value in each.values()]
        self._order = ordered([*outputs, *parameters, *givens])
        self.state = list(filter(is_shared, self._order.leaves))

    def state_now(self, changing: Container[Any] = ()) -> dict[Any, Any]:
        """The shared variables that it reads. Those that are `changing` may be overwritten in place."""
        return {v: copy.deepcopy(stored_value(v)) if v in changing else stored_value(v) for v in self.state}

    def observe(self, known: Values) -> list[Observation]:
        """One observation for each cost, given the inputs and the state of a call."""
        if not self.objectives:
            return [Observation([], caveats=[UNCHECKED.format("its gradient lies in a scan or in a copy")])]
        with self._lock, quietly():
            values = known if self._obstacle else self._signature.values(self._interpreter, known)
            pairs = zip(self.objectives, self._builders, strict=True)
            return [self._observe(objective, builder, values) for objective, builder in pairs]

    def _observe(self, objective: Objective, builder: Builder, values: Values) -> Observation:
        replaced = self._signature.replaced
        own = {name: variable for name, variable in objective.trainable.items() if variable not in replaced}
        structure = Observation(
            objective.parameters(self._rules.library, {} if self._obstacle else values),
            builder.graph,
            weights=weights_of(own, values) or None,
            location=objective.location,
        )
        if self._obstacle:
            return replace(structure, caveats=[UNCHECKED.format(self._obstacle)])
        measurement = Measurement(self._interpreter, self._rules, objective, values)
        gradients = measurement.gradients()

        def flow() -> Flow | None:
            with self._lock, quietly():
                return measurement.flow()

        return replace(
            structure,
            losses=measurement.losses,
            gradients=gradients,
            flow=flow,
            caveats=measurement.caveats,
            silence=measurement.silence,
        )

    @cached_property
    def _builders(self) -> list[Builder]:
        rules = Rules(self._rules.library, spare_user_code=True) if self._obstacle else self._rules
        return [Builder(rules, objective, measured=True) for objective in self.objectives]

    @cached_property
    def _obstacle(self) -> str | None:
        if any(variable.owner is not None for variable in self._signature.replaced):
            return "its givens replace a computed variable"
        pending = [] if self._verify else list(self._order.nodes)
        for node in pending:
            if self._rules.is_user_code(node.op):
                return f"that would run your op {name_of(node.op, node.outputs[0])} a second time"
            if body := body_of(core_of(node.op)):
                pending += ordered(body.outputs, body.inputs).nodes
        return None


def weights_of(variables: Mapping[str, Any], values: Values) -> dict[str, Weight]:
    """Only a shared variable is known to be a weight. An input's value may be data."""
    return {
        name: weight_of(values[variable] if variable in values else stored_value(variable))
        for name, variable in variables.items()
        if is_shared(variable)
    }


class _InThread:
    """Stands in for the pattern of a warning filter."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def quietly() -> Iterator[None]:
    """Our own work, which meets no hook and shows no warning.

    `catch_warnings` would silence other threads too, and make the script's own warnings show again.
    """
    filters: Any = warnings.filters
    entry = ("ignore", _InThread(), Warning, None, 0)
    filters.insert(0, entry)
    try:
        with own_work:
            yield
    finally:
        with suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(entry)
