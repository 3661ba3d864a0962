"""All that a watch has learnt about one run, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from gradbridge.analysis.assessment import Assessment, assess
from gradbridge.analysis.forms import Forms
from gradbridge.analysis.magnitudes import MOSTLY_SILENT, silent_share
from gradbridge.analysis.motion import Changes, Motions
from gradbridge.analysis.terms import HiddenCut
from gradbridge.analysis.trends import Trends
from gradbridge.analysis.updates import Updates
from gradbridge.evidence.events import Pulse
from gradbridge.evidence.graph import Graph
from gradbridge.evidence.location import Location
from gradbridge.evidence.measurements import Gradient, Parameter
from gradbridge.evidence.observation import Observation
from gradbridge.evidence.vocabulary import TOTAL
from gradbridge.report import Sample
from gradbridge.watching.history import History
from gradbridge.watching.ledger import Ledger
from gradbridge.watching.nonfinite import Episodes
from gradbridge.watching.schedule import Schedule

MAX_CAVEATS = 20


class Record:
    def __init__(self, schedule: Schedule, rerun: Callable[[int, bool, bool], str | None]) -> None:
        """`rerun` gives the command that traces a step, with `eager` and `verify` if it is told so."""
        self.schedule, self._rerun = schedule, rerun
        self.ledger, self.episodes, self.updates = Ledger(), Episodes(), Updates()
        self.motions, self.trends, self.history, self.forms = Motions(), Trends(), History(), Forms()
        self.pulses = self.samples = self.last_sample = self.last_look = 0
        self.swaps = 0
        """How many looks found another model's weights under the same names."""
        self.wants_a_trace = False
        self.died_for_want_of_gradient = False
        """The script's exception came from a gradient call, or is about a None."""
        self.losses: dict[str, float] = {}
        self.dead_terms: dict[object, HiddenCut] = {}
        self.partial_cuts: dict[object, HiddenCut] = {}
        self.caveats: dict[str, None] = {}
        self.gradient_calls: dict[str, Location] = {}
        """By parameter, the latest that reached it."""
        self.sparse: set[str] = set()
        self._searched: WeakKeyDictionary[Graph, Sequence[Parameter]] = WeakKeyDictionary()
        """The graphs whose hidden cuts are all known. A compiled step shows the same one each time."""
        self.is_opaque = False
        """Some compiled step can be looked into only with compilation off."""
        self.has_guard = False
        """Some compiled step may take NaN and Inf out before its pulse is taken."""
        self._has_sizes = self._needs_verify = False
        self._scale, self._scale_fell_in = 0.0, -1

    def is_undecided(self, step: int) -> bool:
        """Whether the step after this one will settle something."""
        if self.episodes.is_beyond_repair:
            return self.episodes.is_look_due
        return self.episodes.is_undecided or self._scale_fell_in == step or self.ledger.is_undecided(step)

    @property
    def is_calm(self) -> bool:
        """Whether the weights move, and nothing waits to be confirmed."""
        is_open = self.schedule.undecided or self.episodes.current is not None or self.trends.is_suspicious
        return self.motions.have_moved() and not is_open

    def assess(self, step: int, observation: Observation) -> Assessment:
        """Judge one step alone. This runs its flow, if there is something to explain."""
        traced = self.schedule.traces(step)
        if not self.episodes.wants_a_flow(traced):
            observation = replace(observation, flow=None)
        graph, parameters = observation.graph, observation.parameters
        sized = self.wants_sizes(step) and observation.gradients is not None
        is_known = graph is not None and self._searched.get(graph) == parameters
        return assess(_unscaled(observation), sized=sized, is_known=is_known)

    def wants_sizes(self, step: int) -> bool:
        is_missed = self.trends.wants_magnitudes or not self._has_sizes
        return self.schedule.sizes(step) or (is_missed and self.schedule.traces(step))

    def add_pulse(self, step: int, pulse: Pulse, of_gradients: bool, steps: int = 1) -> None:
        self.pulses += steps
        if pulse.scale is not None:
            self._scale_fell_in = step if pulse.scale < self._scale else self._scale_fell_in
            self._scale = pulse.scale
        self.episodes.pulse(step, pulse, of_gradients)
        scale, norms = pulse.scale or 1.0, pulse.norms or {}
        norm = math.hypot(*norms.values()) / scale if norms else None
        self.trends.record_step(step, None if pulse.loss is None else pulse.loss / scale, norm)
        if pulse.finite and norms:
            self.ledger.record_norms(step, norms)

    def add(
        self,
        step: int,
        observation: Observation,
        found: Assessment,
        updates: int,
        requested: bool,
        scaled: bool,
    ) -> Sample | None:
        """`updates` is how many came before this step."""
        changes = self.add_weights(step, observation, updates)
        if observation.weights or not found.structural:  # A symbolic gradient call comes before its step.
            self.last_look = step
        self.schedule.count_check(step)
        self._needs_verify |= observation.needs_verify
        self.is_opaque |= observation.graph is not None and observation.graph.blind is not None
        self._add_caveats(found)
        if observation.location:
            reached = (name for name, judgement in found.judgements.items() if not judgement.fault)
            self.gradient_calls |= dict.fromkeys(reached, observation.location)
        for kept, cuts in ((self.dead_terms, found.dead_terms), (self.partial_cuts, found.partial_cuts)):
            kept.update({(cut.fault.identity, cut.term): cut for cut in cuts})
        if observation.graph is not None and not any(j.fault for j in found.judgements.values()):
            self._searched[observation.graph] = observation.parameters
        self.episodes.observe(step, found, changes.spoiled, observation.scale, scaled)
        self.swaps += changes.is_swap
        if not found.structural:
            self.episodes.see_weights(changes.resumed if observation.weights else None)
        if moved := [name for name in observation.weights or () if self.motions[name].is_moving]:
            self.episodes.survive_an_update(moved, self.last_sample)
        episode = self.episodes.current
        if episode and episode.has_spoiled_weights:
            episode.has_exploded |= self.trends.explosion(ended_in_nan=True) is not None
        elif episode and not episode.is_scaled:
            episode.record_growth(self.last_sample, changes.growing)
        # With NaN in the weights, zeros and missing gradients mean nothing.
        if not (self.episodes.is_beyond_repair and self.ledger.entries):
            self.wants_a_trace |= self.ledger.record(
                step, found.judgements, observation.graph is not None, requested
            )
        if found.structural:
            return None
        gradients = {name: j.gradient for name, j in found.judgements.items() if j.gradient}
        self.forms.lookups |= found.lookups
        for name, gradient in gradients.items():
            self.forms.record(found.judgements[name].parameter, gradient.form)
        norms = {name: gradient.norm for name, gradient in gradients.items()}
        if not observation.scale:
            self.updates.clipping.gradients(step, norms, observation.stored_norms or {})
        self.trends.record_step(step, found.losses.get(TOTAL), math.hypot(*norms.values()))
        if episode is None or episode.is_harmless:
            self.losses = found.losses or self.losses
        if episode is None:
            self._add_magnitudes(step, observation, found, gradients, changes)
            has_moved = not observation.weights or any(
                self.motions[name].is_moving for name in observation.weights
            )
            self.updates.waste.record_step(step, updates, observation.location, has_moved)
        self.samples, self.last_sample = self.samples + (step > self.last_sample), step
        weights = {name: weight.norm for name, weight in (observation.weights or {}).items()}
        sample = Sample(step, found.losses.get(TOTAL), norms, weights, changes.sizes)
        self.history.add(sample)
        return sample

    def add_failure(self, step: int, found: Assessment) -> None:
        hint = None if self.schedule.traces(step) else self.hint_for(step)
        for name, judgement in found.judgements.items():
            if hint and judgement.fault and judgement.status == "unknown":
                found.judgements[name] = judgement._replace(fault=judgement.fault._replace(hint=hint))
        self.ledger.record_failure(step, found.judgements)
        self._add_caveats(found)

    def _add_caveats(self, found: Assessment) -> None:
        if len(self.caveats) < MAX_CAVEATS:
            self.caveats.update(dict.fromkeys(found.caveats))

    def add_last_look(self, step: int, observation: Observation) -> None:
        """At the weights, and at a forward pass that no gradient call has followed."""
        spoiled = self.add_weights(step, observation, self.updates.count).spoiled
        found = assess(observation)
        if (spoiled and not self.episodes.may_be_discarded) or found.loss_fault:
            found.judgements = {name: entry.best for name, entry in self.ledger.entries.items()}
            self.episodes.observe(step, found, spoiled, None, False)

    def add_weights(self, step: int, observation: Observation, updates: int) -> Changes:
        changes = self.motions.record(step, updates, observation.weights or {})
        if observation.weights:
            self.trends.record_weights(self.motions)
        return changes

    def _add_magnitudes(
        self,
        step: int,
        observation: Observation,
        found: Assessment,
        gradients: Mapping[str, Gradient],
        changes: Changes,
    ) -> None:
        silence = observation.silence or {}
        if found.magnitudes and observation.flow:
            self.trends.record_magnitudes(found.magnitudes, is_first=not self._has_sizes)
            self._has_sizes = True
            self.sparse.update(name for name in silence if silent_share(silence[name]) > MOSTLY_SILENT)
        self.sparse.update(name for name, gradient in gradients.items() if gradient.form != "dense")
        norms = {name: gradient.norm for name, gradient in gradients.items()}
        self.wants_a_trace |= self.trends.record_sample(step, norms, changes.speeds, silence)
        if self.trends.has_new_suspects() and step > self.schedule.window:
            self.schedule.suspect(step)

    def hint_for(self, step: int) -> str | None:
        # The inputs of a large loop are saved only on request, even in the first steps.
        was_unsaved = self.episodes.current and self.episodes.current.born_by
        was_traced = (
            self.schedule.is_asked_for(range(step, step + 1)) if was_unsaved else self.schedule.traces(step)
        )
        is_unfelt = self.episodes.current is not None and self.episodes.current.is_unfelt
        eager = self.is_opaque or is_unfelt or (was_traced and not self._needs_verify)
        command = self._rerun(step, eager, self._needs_verify)
        return command and f"to get the line, repeat the run with the same seeds: `{command}`"


def _unscaled(observation: Observation) -> Observation:
    scale, gradients, losses = observation.scale, observation.gradients, observation.losses
    if not scale or scale == 1:
        return observation
    if gradients is not None:
        gradients = {
            n: g._replace(norm=g.norm / scale) if isinstance(g, Gradient) else g for n, g in gradients.items()
        }
    return replace(
        observation, gradients=gradients, losses=losses and {t: v / scale for t, v in losses.items()}
    )
