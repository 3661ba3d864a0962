"""Turning what the hooks saw into observations, under names that tell a run's models apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from gradbridge.plugin import TOTAL, Failure, Flow, Gradient, Graph, Monitor, Observation, Parameter
from gradbridge_jax import cuts
from gradbridge_jax.places import Place, Places
from gradbridge_jax.program import CALLBACKS, Program, nested_equations
from gradbridge_jax.replay import Replay
from gradbridge_jax.rules import Rules
from gradbridge_jax.structure import Structure
from gradbridge_jax.watching.taps import Reading, Sample, Site


class Observer:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.caveats: list[str] = []
        self._shapes: dict[str, tuple[int | None, ...]] = {}
        self._renamed: dict[tuple[Parameter, ...], list[Parameter]] = {}
        self._has_model = False
        self._is_scaled = False

    def takes_for_inputs(self, arrays: Sequence[Any]) -> bool:
        """In a run that trains a model, a gradient for bare arrays is a saliency map or an attack."""
        return self._has_model and any(getattr(array, "shape", ()) for array in arrays)

    def is_step(self, site: Site) -> bool:
        return not (site.is_bare and self.takes_for_inputs(site.parameters))

    def deliver(self, reading: Reading) -> None:
        """The values of an eager call."""
        if self.is_step(reading.site):
            with self.monitor.guard():
                self.observe(reading.site, jax.device_get(reading.summary()), reading.sample)
            self.monitor.step()

    def observe(
        self, site: Site, summary: Sequence[Any], sample: Callable[[], Sample], trace: bool = False
    ) -> None:
        """`summary` is that of a `Reading`. The sample is asked for only to explain a zero or a NaN."""
        parameters = self._parameters(site)
        loss, *norms = map(float, summary)
        gradients = {p.name: Gradient(norm) for p, norm in zip(parameters, norms, strict=True)}
        graph = self._graph(site) if trace or self.monitor.tracing else None
        flow = partial(self._flow, site, sample) if graph is not None else None
        observation = Observation(parameters, graph, {TOTAL: loss}, gradients, flow, self.caveats)
        self.monitor.observe(observation, scaled=self._is_scaled)

    def observe_structure(self, site: Site) -> None:
        if site.program is not None and self.is_step(site):
            self.monitor.observe(Observation(self._parameters(site), self._graph(site), caveats=self.caveats))

    def explain_backward(self, site: Site, error: Exception) -> None:
        if site.program is not None and (structure := self._structure(site)).certain_failures():
            self.monitor.raised(Observation(self._parameters(site), structure.graph), error)

    def explain_forward(self, site: Site, error: Exception, refused: Any) -> None:
        """The trace ends at the error, so only the parameters behind that get a verdict."""
        structure = self._structure(site)
        failures = structure.possible_failures()
        if refused is not None:
            op = "NumPy" if isinstance(error, jax.errors.TracerArrayConversionError) else "Python"
            reason = cuts.conversion(op)
            failure = Failure(reason.cause, op, Places().locator.of_error(error), reason.detail, reason.hint)
            failures = dict.fromkeys(structure.parameters_behind(refused), failure)
        if affected := [parameter for parameter in self._parameters(site) if parameter.name in failures]:
            self.monitor.raised(Observation(affected, gradients=failures), error)

    def _parameters(self, site: Site) -> list[Parameter]:
        """Calls share a name if it has the same shape in each. Otherwise the later model gets a prefix."""
        key = tuple(site.parameters)
        if key not in self._renamed:
            parameters, count = site.parameters, 1
            while any(self._shapes.get(p.name, p.shape) != p.shape for p in parameters):
                label = site.label if count == 1 else f"{site.label}#{count}"
                parameters, count = [p._replace(name=f"{label}.{p.name}") for p in key], count + 1
            self._shapes.update({parameter.name: parameter.shape for parameter in parameters})
            self._renamed[key] = parameters
            self._has_model |= not site.is_bare
        return self._renamed[key]

    def _program(self, site: Site) -> Program:
        assert site.program is not None
        return site.program._replace(names=[parameter.name for parameter in self._parameters(site)])

    def _structure(self, site: Site) -> Structure:
        places = Places()
        return Structure(self._program(site), places, Rules(places.is_users_rule))

    def _graph(self, site: Site) -> Graph | None:
        if site.program is None:
            return None
        names = tuple(self._program(site).names)
        if names not in site.graphs:
            site.graphs[names] = self._structure(site).graph
            # Training in float16 comes with a loss scale, which overflows now and then on purpose.
            outputs = (var.aval for eqn in nested_equations(site.program.eqns) for var in eqn.outvars)
            self._is_scaled |= any(getattr(aval, "dtype", None) == jnp.float16 for aval in outputs)
        return site.graphs[names]

    def _flow(self, site: Site, sample: Callable[[], Sample]) -> Flow | None:
        program, places = self._program(site), Places()
        equations = list(nested_equations(program.eqns))
        if any(map(places.is_users_rule, equations)) or calls_user_code(equations):
            self.add_caveat(_NOT_REPLAYED)
            return None
        inputs, devices = sample()
        try:
            return Replay(places, Rules(), devices).flow(program, inputs) if inputs else None
        except Exception:  # A collective over the axis of an enclosing vmap, for one, cannot run alone.
            return None

    def add_caveat(self, sentence: str) -> None:
        if sentence not in self.caveats:
            self.caveats.append(sentence)


_NOT_REPLAYED = (
    "The loss holds a custom rule or a callback, which is not run a second time while watching. "
    "gradbridge.diagnose finds where its zeros and NaNs arise."
)


def calls_user_code(equations: Sequence[Any]) -> bool:
    """Whether running the equations again would call back into one of the user's functions."""
    places = Places()
    callbacks = (eqn for eqn in equations if eqn.primitive.name in CALLBACKS and eqn.outvars)
    locations = (places.of(eqn, Place()).location for eqn in callbacks)
    return any(location is None or location.library is None for location in locations)
