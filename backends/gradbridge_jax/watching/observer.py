"""Turning what the hooks saw into observations, under names that tell a run's models apart."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradbridge.plugin import (
    TOTAL,
    Failure,
    Flow,
    Gradient,
    Graph,
    Monitor,
    Observation,
    Parameter,
    describe_error,
    log_fallback,
    swallowed,
)
from gradbridge_jax import internals
from gradbridge_jax.guards import unguarded
from gradbridge_jax.jaxprs.program import CALLBACKS, Program, nested_equations
from gradbridge_jax.tracing import reasons
from gradbridge_jax.tracing.builder import Builder
from gradbridge_jax.tracing.flow import Replay
from gradbridge_jax.tracing.places import Place, Places
from gradbridge_jax.tracing.rules import Rules
from gradbridge_jax.watching import copies
from gradbridge_jax.watching.declarations import Declarations
from gradbridge_jax.watching.taps import GradientCall, Reading, Sample

MAX_DELAY = 10
"""For this many steps a verdict may wait for the script to show that the cut is meant."""

_NOT_REPLAYED = (
    "The loss holds a custom rule or a callback, which is not run a second time while watching. "
    "gradbridge.diagnose finds where its zeros and NaNs arise."
)


class _Outline(NamedTuple):
    graph: Graph
    starved: frozenset[str]
    """The parameters to which the loss has no path."""


@dataclass
class _Model:
    """The parameters that some gradient calls have in common."""

    parameters: list[Parameter]
    sightings: int = 0
    was_finite: bool = False
    followers: set[str] = field(default_factory=set)
    glimpses: dict[str, Any] | None = None


class Observer:
    def __init__(self, monitor: Monitor, declarations: Declarations) -> None:
        self.monitor, self._declarations = monitor, declarations
        self.lock = threading.RLock()
        self._shapes: dict[str, tuple[int | None, ...]] = {}
        self._models: dict[tuple[Parameter, ...], _Model] = {}
        self._postponed: dict[GradientCall, int] = {}
        self._has_model = self._is_scaled = False
        self.is_undecided = False
        """The last observation has left a verdict for the next."""

    @contextmanager
    def attempt(self, subject: str) -> Iterator[None]:
        """Our own work on one call. If it fails, the watch goes on without that call."""
        try:
            with unguarded():
                yield
        except Exception as error:
            log_fallback(f"{subject} is not examined")
            self.monitor.caveat(f"{subject} could not be examined: {describe_error(error)}")

    def is_new(self, site: GradientCall) -> bool:
        """A model that joins a run late has its first steps traced too."""
        return bool(site.parameters) and self._model(site).sightings < 2

    def was_finite(self, site: GradientCall) -> bool:
        return bool(site.parameters) and self._model(site).was_finite

    def deliver(self, reading: Reading) -> None:
        """The values of an eager call."""
        site = reading.site
        with self.lock, self.attempt("A gradient call"):
            if site.unexamined:
                self.monitor.caveat(site.unexamined)
            else:
                summary = jax.device_get(reading.summary())
                self.observe(site, summary, reading.sample, reading.glimpses, trace=True)
        self.monitor.step()

    def observe(
        self,
        site: GradientCall,
        summary: Sequence[Any],
        sample: Callable[[], Sample],
        glimpses: Callable[[], Sequence[Any]],
        trace: bool,
    ) -> None:
        """`summary` is that of a `Reading`. The rest is asked for only to explain a zero or a NaN."""
        model = self._model(site)
        loss, *norms = map(float, summary)
        gradients = {p.name: Gradient(norm) for p, norm in zip(model.parameters, norms, strict=True)}
        outline = self._outline(site) if trace or self.monitor.tracing else None
        left_out = self._undecided(site, outline, glimpses) if outline else set()
        model.sightings += 1
        model.was_finite |= all(map(math.isfinite, norms))
        self.is_undecided = bool(left_out)
        if left_out:
            self.postpone(site)
        elif outline:
            self._postponed.pop(site, None)
        if site.is_bare and self._has_model:
            # Beside a model these are a saliency map or an attack. Only a cut makes their zeros a fault.
            left_out |= {
                n for n, g in gradients.items() if not g.norm and not (outline and n in outline.starved)
            }
        idle = {name for name, gradient in gradients.items() if not 0 < gradient.norm < math.inf}
        parameters = [p for p in self._as_meant(site, idle) if p.name not in left_out]
        graph, flow = (outline.graph, partial(self._flow, site, sample)) if outline else (None, None)
        observation = Observation(
            parameters, graph, {TOTAL: loss} if site.has_loss else None, gradients, flow
        )
        self.monitor.observe(observation, scaled=self._is_scaled)
        for other, since in list(self._postponed.items()):
            is_settled = self._model(other) is model and model.sightings > 1
            if is_settled or self.monitor.steps > since + MAX_DELAY:
                self.observe_structure(other)

    def postpone(self, site: GradientCall) -> None:
        """Its structure is read now, in its own context, and judged once the optimizer has been seen."""
        if self._outline(site):
            self._postponed.setdefault(site, self.monitor.steps)

    def observe_structure(self, site: GradientCall) -> None:
        self._postponed.pop(site, None)
        if outline := self._outline(site):
            self.monitor.observe(Observation(self._as_meant(site, outline.starved), outline.graph))

    def observe_frozen(self, parameters: Sequence[Parameter]) -> None:
        """A call had nothing to differentiate."""
        self.monitor.observe(Observation(parameters, gradients={}))

    def finish(self) -> None:
        for site in list(self._postponed):
            with self.lock, self.attempt("A gradient call"):
                self.observe_structure(site)

    def explain_backward(self, site: GradientCall, error: Exception) -> None:
        if site.program is not None and (structure := self._structure(site)).certain_failures():
            self._postponed.pop(site, None)
            self.monitor.raised(Observation(self._model(site).parameters, structure.graph), error)

    def explain_forward(self, site: GradientCall, error: Exception, refused: Any) -> None:
        """The trace ends at the error, so only the parameters behind that get a verdict."""
        structure = self._structure(site)
        failures = structure.possible_failures()
        if refused is not None:
            op = "NumPy" if isinstance(error, jax.errors.TracerArrayConversionError) else "Python"
            reason = reasons.conversion(op)
            failure = Failure(reason.cause, op, Places().locator.of_error(error), reason.detail, reason.hint)
            failures = dict.fromkeys(structure.parameters_behind(refused), failure)
        if affected := [
            parameter for parameter in self._model(site).parameters if parameter.name in failures
        ]:
            self.monitor.raised(Observation(affected, gradients=failures), error)

    def _undecided(
        self, site: GradientCall, outline: _Outline, glimpses: Callable[[], Sequence[Any]]
    ) -> set[str]:
        """The starved parameters that the first update may yet show to be frozen, or to follow others."""
        model = self._model(site)
        starved = {p.name for p in self._as_meant(site, outline.starved) if not p.frozen} & outline.starved
        if groups := copies.mirrored(model.parameters, outline.graph, starved):
            with swallowed("comparing a network with its copy"):
                now = dict(zip((p.name for p in model.parameters), jax.device_get(glimpses()), strict=True))
                found = (pairs for pairs in groups if copies.follows(pairs, model.glimpses, now))
                model.followers.update(name for pairs in found for name, _ in pairs)
                model.glimpses = now
        return starved if not model.sightings and (groups or "optax" in sys.modules) else set()

    def _as_meant(self, site: GradientCall, idle: Collection[str]) -> list[Parameter]:
        """The parameters, with those frozen that get no gradient and that the script does not train.

        One that gets a gradient stays as it is, since a later optimizer with no mask would go unseen.
        """
        model = self._model(site)
        intent = self._declarations.about(site.parameters)
        is_all_frozen = all(p.frozen or p.name in intent.frozen for p in site.parameters)
        declared = intent.frozen | intent.left_out
        parameters = list(model.parameters)
        for index, (own, parameter) in enumerate(zip(site.parameters, parameters, strict=True)):
            is_meant = own.name in declared or index in site.discarded or parameter.name in model.followers
            if not parameter.frozen and (is_all_frozen or (is_meant and parameter.name in idle)):
                parameters[index] = parameter._replace(frozen="not_trainable")
        return parameters

    def _model(self, site: GradientCall) -> _Model:
        """Calls share a name if it has the same shape in each. Otherwise the later model gets a prefix."""
        key = tuple(site.parameters)
        if site.is_bare and self._has_model:  # The shape of an input changes with the batch.
            key = tuple(p._replace(shape=(None,) * len(p.shape)) for p in key)
        if key not in self._models:
            parameters, count = site.parameters, 1
            while any(self._shapes.get(p.name, p.shape) != p.shape for p in parameters):
                label = site.label if count == 1 else f"{site.label}#{count}"
                parameters, count = [p._replace(name=f"{label}.{p.name}") for p in site.parameters], count + 1
            self._shapes.update({parameter.name: parameter.shape for parameter in parameters})
            self._models[key] = _Model(parameters)
            self._has_model |= not site.is_bare
        return self._models[key]

    def _program(self, site: GradientCall) -> Program:
        assert site.program is not None
        return site.program._replace(names=[parameter.name for parameter in self._model(site).parameters])

    def _structure(self, site: GradientCall) -> Builder:
        places = Places()
        return Builder(self._program(site), places, Rules(places.is_users_rule))

    def _outline(self, site: GradientCall) -> _Outline | None:
        if site.program is None:
            return None
        names = tuple(self._program(site).names)
        if names not in site.outlines:
            site.outlines[names] = None
            with self.attempt("The structure of a gradient call"):
                structure = self._structure(site)
                site.outlines[names] = _Outline(structure.graph, frozenset(names) - structure.connected())
            # Training in float16 comes with a loss scale, which overflows now and then on purpose.
            outputs = (var.aval for eqn in nested_equations(site.program.eqns) for var in eqn.outvars)
            self._is_scaled |= any(getattr(aval, "dtype", None) == jnp.float16 for aval in outputs)
        outline: _Outline | None = site.outlines[names]
        return outline

    def _flow(self, site: GradientCall, sample: Callable[[], Sample]) -> Flow | None:
        program, places = self._program(site), Places()
        equations = list(nested_equations(program.eqns))
        if any(map(places.is_users_rule, equations)) or calls_user_code(equations):
            self.monitor.caveat(_NOT_REPLAYED)
            return None
        # A collective over the axis of an enclosing vmap, for one, cannot run alone.
        with swallowed("replaying a step"):
            inputs, devices = sample()
            return Replay(places, Rules(), devices).flow(program, inputs) if inputs else None
        return None


def calls_user_code(equations: Sequence[Any]) -> bool:
    """Whether running the equations again would call back into one of the user's functions."""
    places = Places()
    for eqn in equations:
        if eqn.primitive.name in CALLBACKS and eqn.outvars:
            # Equations that a gradient rule adds may have no traceback.
            location, file = places.of(eqn, Place()).location, internals.callback_file(eqn)
            if location.library is None if location else file is None or places.locator.is_user_file(file):
                return True
    return False
