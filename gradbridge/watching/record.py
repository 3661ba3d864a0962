"""All that a watch has learnt about one run, in bounded memory, and the assessment that follows from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from gradbridge.analysis.assessment import Assessment, Judgement, assess, connection_of
from gradbridge.analysis.fault import Conclusion, Fault, sourced
from gradbridge.analysis.magnitudes import MOSTLY_SILENT, silent_share
from gradbridge.analysis.motion import Changes, Motions
from gradbridge.analysis.terms import HiddenCut
from gradbridge.analysis.trends import Explosion, Trends
from gradbridge.analysis.updates import Standing, Updates
from gradbridge.evidence.events import Pulse
from gradbridge.evidence.location import Location
from gradbridge.evidence.measurements import Gradient
from gradbridge.evidence.observation import Observation
from gradbridge.evidence.vocabulary import TOTAL
from gradbridge.report import Sample
from gradbridge.watching.history import History
from gradbridge.watching.ledger import UNHELD_STREAK, Ledger, State
from gradbridge.watching.nonfinite import Episodes
from gradbridge.watching.schedule import LONG_RUN, Schedule

MAX_CAVEATS = 20


class Record:
    def __init__(self, schedule: Schedule, rerun: Callable[[int, bool], str | None]) -> None:
        """`rerun` gives the command that traces a step, with compilation switched off if it is told so."""
        self.schedule, self._rerun = schedule, rerun
        self.ledger, self.episodes, self.updates = Ledger(), Episodes(self._command_for), Updates()
        self.motions, self.trends, self.history = Motions(), Trends(), History()
        self.pulses = self.samples = self.last_sample = self.last_look = 0
        self.wants_a_trace = False
        self._losses: dict[str, float] = {}
        self._dead_terms: dict[object, HiddenCut] = {}
        self._partial_cuts: dict[object, HiddenCut] = {}
        self._caveats: dict[str, None] = {}
        self._gradient_call: Location | None = None
        self._sparse: set[str] = set()
        self._has_sizes = self._is_opaque = False
        self._scale, self._scale_fell_in = 0.0, -1

    def is_undecided(self, step: int) -> bool:
        """Whether the step after this one will settle something."""
        if self.episodes.is_beyond_repair:
            return False
        return self.episodes.is_undecided or self._scale_fell_in == step or self.ledger.is_undecided(step)

    def assess(self, step: int, observation: Observation) -> Assessment:
        """Judge one step alone. This runs its flow, if there is something to explain."""
        traced = self.schedule.traces(step)
        if not self.episodes.wants_a_flow(traced):
            observation = replace(observation, flow=None)
        return assess(
            _unscaled(observation), sized=self.wants_sizes(step) and observation.gradients is not None
        )

    def wants_sizes(self, step: int) -> bool:
        is_missed = self.trends.wants_magnitudes or not self._has_sizes
        return self.schedule.sizes(step) or (is_missed and self.schedule.traces(step))

    def add_pulse(self, step: int, pulse: Pulse, of_gradients: bool, steps: int = 1) -> None:
        self.pulses += steps
        if pulse.scale is not None:
            self._scale_fell_in = step if pulse.scale < self._scale else self._scale_fell_in
            self._scale = pulse.scale
        self.episodes.pulse(step, pulse.finite, pulse.scale, of_gradients)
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
        self._is_opaque |= observation.graph is not None and observation.graph.blind is not None
        self._add_caveats(found)
        self._gradient_call = observation.location or self._gradient_call
        for kept, cuts in ((self._dead_terms, found.dead_terms), (self._partial_cuts, found.partial_cuts)):
            kept.update({(cut.fault.identity, cut.term): cut for cut in cuts})
        self.episodes.observe(step, found, changes.spoiled, observation.scale, scaled)
        episode = self.episodes.current
        # With NaN in the weights, zeros and missing gradients mean nothing.
        if not (self.episodes.is_beyond_repair and self.ledger.entries):
            self.wants_a_trace |= self.ledger.record(
                step, found.judgements, observation.graph is not None, requested
            )
        if found.structural:
            return None
        gradients = {name: j.gradient for name, j in found.judgements.items() if j.gradient}
        norms = {name: gradient.norm for name, gradient in gradients.items()}
        self.trends.record_step(step, found.losses.get(TOTAL), math.hypot(*norms.values()))
        if episode is None:
            self._losses = found.losses or self._losses
            self._add_magnitudes(step, observation, found, gradients, changes)
        self.samples, self.last_sample = self.samples + (step > self.last_sample), step
        weights = {name: weight.norm for name, weight in (observation.weights or {}).items()}
        sample = Sample(step, found.losses.get(TOTAL), norms, weights, changes.sizes)
        self.history.add(sample)
        return sample

    def add_failure(self, step: int, found: Assessment) -> None:
        self.ledger.record_failure(step, found.judgements)
        self._add_caveats(found)

    def _add_caveats(self, found: Assessment) -> None:
        if len(self._caveats) < MAX_CAVEATS:
            self._caveats.update(dict.fromkeys(found.caveats))

    def add_last_look(self, step: int, observation: Observation) -> None:
        """At the weights, and at a forward pass that no gradient call has followed."""
        spoiled = self.add_weights(step, observation, self.updates.count).spoiled
        found = assess(observation)
        if spoiled or found.loss_fault:
            found.judgements = {name: entry.best for name, entry in self.ledger.entries.items()}
            self.episodes.observe(step, found, spoiled, None, False)

    def add_weights(self, step: int, observation: Observation, updates: int) -> Changes:
        changes = self.motions.record(step, updates, observation.weights or {})
        if observation.weights:
            self.trends.record_weights(self.motions)
        return changes

    def so_far(self, step: int) -> Assessment | None:
        """The problems that later steps are unlikely to change, or None if there is none."""
        is_settled = self.schedule.is_tracing_over(step)
        sure = {name: self._standing(name) for name in self.ledger.certain(step)} if is_settled else {}
        entries = self.ledger.entries
        result = Assessment(
            {name: sure.get(name, entry.best._replace(fault=None)) for name, entry in entries.items()}
        )
        if is_settled:
            result.dead_terms = list(self._dead_terms.values())
        is_hopeless = step >= LONG_RUN and not any(motion.has_moved for motion in self.motions.values())
        if not (self.episodes.wants_a_trace and self.schedule.traces(step + 1)):
            self._conclude(
                result, step, self.ledger.unheld(UNHELD_STREAK) if is_settled else [], False, is_hopeless
            )
        has_fault = any(judgement.fault for judgement in result.judgements.values())
        return (
            result
            if has_fault or result.loss_fault or result.dead_terms or result.unheld or result.conclusions
            else None
        )

    def final(self, step: int, is_complete: bool) -> Assessment:
        """`is_complete` is false if the run was ended before it could show what it does in the long run."""
        result = Assessment(
            {name: self._standing(name) for name in self.ledger.entries},
            dead_terms=list(self._dead_terms.values()),
            structural=not self.samples,
            caveats=list(self._caveats),
        )
        self._conclude(result, step, self.ledger.unheld(), True, is_complete or step >= LONG_RUN)
        healthy = {name for name, judgement in result.judgements.items() if judgement.fault is None}
        result.partial_cuts = [
            cut for cut in self._partial_cuts.values() if healthy.issuperset(cut.parameters)
        ]
        result.connectivity = {TOTAL: {name: connection_of(j) for name, j in result.judgements.items()}}
        return result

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
            self._sparse.update(name for name in silence if silent_share(silence[name]) > MOSTLY_SILENT)
        self._sparse.update(name for name, gradient in gradients.items() if gradient.form != "dense")
        norms = {name: gradient.norm for name, gradient in gradients.items()}
        self.wants_a_trace |= self.trends.record_sample(step, norms, changes.speeds, silence)

    def _command_for(self, step: int) -> str | None:
        return self._rerun(step, self._is_opaque or self.schedule.traces(step))

    def _standing(self, name: str) -> Judgement:
        judgement, entry = self.ledger.verdict(name), self.ledger.entries[name]
        if entry.state is State.LOST and judgement.fault and judgement.status == "zero":
            last_norm = entry.best.gradient.norm if entry.best.gradient else 0.0
            others_learn = len(self.ledger.waiting) < sum(
                bool(e.last_good) for e in self.ledger.entries.values()
            )
            if self.trends.is_at_minimum(judgement.fault, last_norm, entry.largest_norm, others_learn):
                return entry.best
        has_woken = name in self.motions and self.motions[name].has_woken
        if entry.state is State.WAITING and judgement.status == "zero" and has_woken:
            return judgement._replace(fault=None)  # A rare batch has trained it between two samples.
        return judgement

    def _conclude(
        self, result: Assessment, step: int, unheld: list[str], ended: bool, is_complete: bool
    ) -> None:
        """Add what is known of NaN, magnitudes and updates to the verdicts on arrival."""
        ledger, updates, episode = self.ledger, self.updates, self.episodes.current
        result.losses, result.fixed = self._losses, {*ledger.fixed, *updates.named_by("masked")}
        self.episodes.blame_update(updates.update_of(episode.spread_to if episode else ())[0])
        self.episodes.add_to(result, ended)
        is_spoiled = any(judgement.status == "nonfinite" for judgement in result.judgements.values())
        is_spoiled |= result.loss_fault is not None and not result.loss_fault.benign
        if explosion := self.trends.explosion(is_spoiled):
            self._explode(result, explosion, is_spoiled)
            return
        stories, result.unheld = updates.unheld(
            [name for name in unheld if name not in result.fixed], self.motions
        )
        result.unheld += updates.unheld([name for name in unheld if name in ledger.fixed], self.motions)[1]
        result.conclusions += stories
        left_behind = updates.named_by("replaced").keys() & (ledger.held or set()) if stories else set()
        result.unlisted = {*result.unlisted, *(name for name in left_behind if name in ledger.waiting)}
        if is_spoiled:
            return
        healthy = (
            j for name, j in result.judgements.items() if not j.fault and not ledger.entries[name].best.fault
        )
        norms = {j.parameter.name: j.gradient.norm if j.gradient else 0.0 for j in healthy}
        standing = Standing(
            step,
            self.motions,
            norms,
            ledger.entries if step else (),  # Before any step, only a symbolic gradient has been seen.
            ledger.held,
            ledger.inputs,
            self._sparse,
            self._gradient_call,
            is_complete,
        )
        # A dropped result may be that of a dry run, so the first steps get to show otherwise.
        if not ended and not self.schedule.is_tracing_over(step) and step:
            return
        lost = updates.lost(standing) if episode is None else []
        explained = {
            name for conclusion in lost if conclusion.severity != "note" for name in conclusion.parameters
        }
        idle = {name for conclusion in lost for name in conclusion.parameters}
        weak = list(
            self.trends.conclusions(self.motions, norms, {*idle, *unheld, *result.fixed, *ledger.inputs})
        )
        explained |= {name for conclusion in weak for name in conclusion.parameters}
        result.conclusions += [*lost, *weak, *updates.wrong(standing)]
        if episode is None:
            result.conclusions += updates.lost_somehow(standing, explained)
        result.caveats = [*result.caveats, *standing.unchecked]

    def _explode(self, result: Assessment, explosion: Explosion, ended_in_nan: bool) -> None:
        """An explosion and the NaN that ends it are one fault."""
        names = [name for name, j in result.judgements.items() if j.status == "nonfinite" or j.fault is None]
        end = self.episodes.current
        story = explosion.story + (
            f" It reached NaN or Inf in step {end.first}." if end and ended_in_nan else ""
        )
        if explosion.slope:
            fault = explosion.slope.fault._replace(aside=story)
        else:
            location, rate = self.updates.update_of(names)
            story += "" if rate is None else f" The learning rate of this update is {rate:.3g}."
            fault = Fault("exploding", location=sourced(location or self._gradient_call), detail=story)
        for name in names:
            if nonfinite := result.judgements[name].fault:
                placed = nonfinite._replace(location=fault.location, op=fault.op)
                result.judgements[name] = result.judgements[name]._replace(fault=placed)
        result.unlisted, result.loss_fault = {*result.unlisted, *names}, None
        result.conclusions = [Conclusion(fault._replace(step=explosion.step), names)]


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
