"""Driving compiled calls: which of their steps to run again, and how to look back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol

from gradbridge.analysis.assessment import Assessment, assess
from gradbridge.contract.watching import Replayable, read_pulse
from gradbridge.debug import swallowed
from gradbridge.evidence.events import Pulse
from gradbridge.evidence.observation import Observation
from gradbridge.watching import schedule as limits
from gradbridge.watching.calls import Call, Function
from gradbridge.watching.dating import is_sick, nan_onsets, rows_before, with_finite_gradient, with_gradient
from gradbridge.watching.episode import Episode
from gradbridge.watching.imprints import Imprints
from gradbridge.watching.keeping import Keeper
from gradbridge.watching.record import Record

_ONLY_IN_REPLAY = "A replay gave NaN or Inf where the compiled step did not, so its values were left out."
_SLOW_REPLAYS = "Replaying a compiled step is slow here, so fewer steps were sampled."


class Listener(Protocol):
    def attempt(self, subject: str) -> AbstractContextManager[None]: ...
    def caveat(self, sentence: str) -> None: ...
    def add(self, step: int, observation: Observation, found: Assessment, updates: int) -> None: ...


class CompiledCalls:
    def __init__(self, record: Record, listener: Listener) -> None:
        self._record, self._schedule, self._listener = record, record.schedule, listener
        self._functions: dict[int, Function] = {}
        self._kept, self._imprints, self._sampling = Keeper(record.schedule), Imprints(), limits.Allowance()

    def wants(self, replayable: Replayable, first: int) -> bool:
        call = self._new(replayable, first)
        return bool(self._wanted(call)) or self._kept.wants(call)

    def begin(self, replayable: Replayable, first: int) -> Call:
        call = self._new(replayable, first)
        if len(self._functions) < limits.MAX_FUNCTIONS or not call.is_first:
            self._functions[hash(replayable.function)] = call.function
            call.function.calls += 1
        else:
            call.is_first = False  # Such as a function that is made anew in each step.
        with self._listener.attempt("A compiled step"):
            wanted = self._wanted(call)
            self._kept.save(call, is_sampled=bool(wanted))
            for each in call.measure(wanted) if wanted and not call.can_replay else ():
                found = self._record.assess(first + each.index, each)
                call.measured.append((replace(each, flow=each.flow and _spent), found))
            self._kept.store(call)
        return call

    def end(self, call: Call, first: int) -> bool:
        """After the call has run. True if its pulse should be read now."""
        replayable, updates = call.replayable, self._record.updates
        call.steps, call.updates_before = range(first, first + replayable.steps), updates.count
        self._record.has_guard |= replayable.is_guarded
        self._record.episodes.unfelt.update(replayable.unfelt)
        updates.count += replayable.updates
        is_wanted = bool(call.measured or (call.can_replay and self._wanted(call)))
        with self._listener.attempt("The result of a compiled step"):
            call.pulse = replayable.pulse()
        if is_wanted or 0 < call.function.calls <= limits.FIRST_UPDATES:
            with self._listener.attempt("The update in a compiled step"):
                for update in replayable.describe_updates():
                    updates.record(first, update)
        self._kept.add(call)
        # Waiting for a whole loop costs little, and its inputs will not be at hand later.
        is_wanted |= call.is_at_hand and (replayable.steps > 1 or replayable.runs_behind)
        is_wanted |= call.stored is not None
        is_leaving = any(callable(each.pulse) for each in self._kept.leaving() if each is not call)
        return is_wanted or not callable(call.pulse) or (is_leaving and not replayable.runs_behind)

    def fail(self, call: Call, first: int, error: Exception) -> int:
        """After the call has raised. If it met NaN or Inf, it counts, and this gives its number of steps."""
        replayable, record = call.replayable, self._record
        if call.function.failures >= limits.VAIN_FAILURES or record.episodes.is_beyond_repair:
            return 0
        with swallowed("looking into a compiled call that raised"):
            if not replayable.may_be_check(error):
                return 0
            call.function.failures += 1
            call.steps = range(first, first + replayable.steps)
            call.is_at_hand = call.saved is None and replayable.keeps_inputs
            lazy = replayable.pulse()
            call.pulse = pulse = lazy and read_pulse(lazy)
            if (pulse is None or pulse.finite) and call.can_recall:
                step = next(iter(nan_onsets(call, call.steps[-1]) if len(call.steps) > 1 else ()), first)
                if any(map(is_sick, call.measure([step]))):
                    call.steps, call.pulse = range(first, step + 1), Pulse(False)
        if not isinstance(call.pulse, Pulse) or call.pulse.finite:
            return 0
        self._kept.add(call)
        self.read(call)
        self.forget(call)
        call.function.failures -= record.episodes.is_undecided
        return len(call.steps)

    def forget(self, latest: Call) -> None:
        self._kept.forget(latest)

    def read(self, call: Call) -> None:
        """Take in a call's pulse, and the steps that are due or that the pulse makes worth a look."""
        pulse = call.pulse and read_pulse(call.pulse)
        record, steps = self._record, call.steps
        if pulse and not pulse.finite and math.isinf(pulse.level or 0.0):
            if call.is_first:
                self._take(call, steps[:1], steps.start + 1)
            if record.motions.began_with_infinity:
                pulse = call.function.with_masks_excused(pulse)
        call.pulse, call.is_finite = None, pulse and pulse.finite
        if not steps:
            return
        call.function.record_level((pulse and pulse.level) or 0.0)
        if pulse and (imprints := pulse.imprints or pulse.norms):
            self._imprints.record(imprints, steps, None if call.is_loop else call.function.turns)
        if pulse is None or pulse.finite:
            self._take(call, self._wanted(call), steps.stop, recalls=self._has_unseen_onset(call))
            record.ledger.date_by(self._imprints.onset)
        elif record.episodes.current is None and record.episodes.trusts_pulses:
            self._follow_nan(call, pulse)
        else:
            record.add_pulse(steps[0], Pulse(False), of_gradients=False)
            self._take(call, self._wanted(call), steps.stop)
        if pulse is not None:
            pulse = pulse._replace(finite=bool(call.is_finite))
            record.add_pulse(steps[-1], pulse, of_gradients=False, steps=len(steps))

    def look_at_the_last(self) -> None:
        """The run is judged by where it stands."""
        calls = self._kept.calls
        if (
            calls
            and (call := calls[-1]).steps
            and (call.is_finite or not self._record.episodes.is_beyond_repair)
        ):
            self._take(call, call.steps[-1:], call.steps.stop, recalls=self._schedule.undecided)

    def _new(self, replayable: Replayable, first: int) -> Call:
        function = self._functions.get(hash(replayable.function)) or Function()
        steps = range(first, first + replayable.steps)
        return Call(replayable, function, steps, self._record.updates.count, not function.calls)

    def _wanted(self, call: Call) -> list[int]:
        if self._record.episodes.is_beyond_repair and call.is_finite is False:
            return []
        wanted = self._schedule.samples_among(call.steps)
        if wanted and call.is_large and self._record.is_calm:
            last, can_look_back = call.function.last_sample, call.can_be_held or call.replayable.runs_behind
            if all(self._schedule.can_skip(step, last, can_look_back) for step in wanted):
                wanted = []
        if wanted and not self._schedule.undecided and not self._sampling.covers(0):
            self._listener.caveat(_SLOW_REPLAYS)
            wanted = list(filter(self._schedule.traces, wanted))
        # There is no looking back from a NaN in a large call.
        is_last_chance = call.is_large and call.function.is_surging
        wanted += call.steps[: call.is_first or is_last_chance or self._has_unseen_onset(call)]
        return sorted(set(wanted if call.is_loop or not wanted else call.steps))

    def _has_unseen_onset(self, call: Call) -> bool:
        return self._imprints.latest_onset > call.function.last_sample

    def _follow_nan(self, call: Call, pulse: Pulse) -> None:
        """Measure the step in which it began, the next one, and a few before."""
        record, steps = self._record, call.steps
        onsets = self._onsets(call, pulse)
        step = onsets[-1] if onsets else steps[0]
        before = {step - distance for distance in limits.LOOK_BACK} | {*onsets[-2:], *self._wanted(call)}
        if call.can_recall:
            call.measured.clear()  # They would come out of turn.
        for earlier in self._kept.calls if call.can_recall else [call]:
            self._take(earlier, sorted(each for each in before if each in earlier.steps), step, recalls=True)
        if step > steps[0]:
            record.add_pulse(step - 1, Pulse(True), of_gradients=False, steps=0)
        record.add_pulse(step, Pulse(False) if call.is_loop else pulse, of_gradients=False, steps=0)
        if episode := record.episodes.current:
            episode.is_unfelt = call.replayable.is_uncounted and not call.can_recall
            if not onsets:
                episode.born_by = steps[-1]
                record.is_opaque |= call.can_recall
        self._take(call, range(step, step + 2), steps.stop, recalls=True)

    def _onsets(self, call: Call, pulse: Pulse) -> list[int]:
        """Where each row of steps with NaN or Inf begins. All but the last were skipped, or accumulated."""
        steps, turns = call.steps, call.function.turns
        if len(steps) == 1:
            return [steps[0]]
        spoiled = (name for name, imprint in (pulse.imprints or {}).items() if not math.isfinite(imprint))
        by_turn = [] if call.is_loop else sorted(steps[turns[name]] for name in spoiled if name in turns)[:1]
        if call.can_recall:
            with self._listener.attempt("A compiled loop"):
                return nan_onsets(call, written_in=min([*by_turn, steps[-1]]))
        return by_turn

    def _take(self, call: Call, wanted: Sequence[int], until: int, recalls: bool = False) -> None:
        """Record these steps of the call, or those that were measured before it ran."""
        first, record = call.steps.start, self._record
        ready = [pair for pair in call.measured if first + pair[0].index < until]
        del call.measured[: len(ready)]
        for observation, found in ready:
            self._add(call, observation, found)
        steps = [step for step in wanted if record.last_look < step < until]
        if not steps or not (call.can_recall if recalls else call.can_replay):
            return
        is_routine = not call.is_first and not self._schedule.traces(first)
        timing = self._sampling.spending() if is_routine else nullcontext()
        with timing, self._listener.attempt("A compiled step"):
            for observation in call.measure(steps):
                may_hide_nan = call.replayable.unfelt and call.is_loop and call.is_finite
                if may_hide_nan and record.episodes.current is None and is_sick(observation):
                    call.is_finite = False
                    self._follow_nan(call, Pulse(False))
                    return
                self._add(call, observation, record.assess(first + observation.index, observation))

    def _add(self, call: Call, observation: Observation, found: Assessment) -> None:
        record, step = self._record, call.steps.start + observation.index
        # A loss scaler or a guard keeps the results finite by skipping the update.
        is_skipped = (
            call.replayable.is_guarded or call.replayable.was_skipped or observation.scale is not None
        )
        is_skipped |= not set(call.replayable.unfelt) <= with_finite_gradient(observation)
        is_skipped |= record.motions.are_unchanged(observation.weights or {})
        if call.is_finite and is_sick(observation, with_weights=False) and not is_skipped:
            self._listener.caveat(_ONLY_IN_REPLAY)
            observation = replace(observation, gradients=None, losses=None, flow=None)
            found = assess(observation)
        was_sound, last_sample = record.episodes.current is None, call.function.last_sample
        self._listener.add(step, observation, found, call.updates_until(step))
        call.function.last_sample = step
        call.function.record_turn(observation.index, found.judgements)
        self._imprints.had_a_gradient(with_gradient(observation) & with_finite_gradient(observation))
        if episode := record.episodes.current:
            episode.is_guarded |= call.replayable.is_guarded
            if was_sound and call.is_finite and episode.names and not episode.has_spoiled_weights:
                self._date_unfelt_nan(episode, last_sample)
        if undated := record.ledger.undated():
            for name, row in rows_before(step, undated, self._kept, with_gradient).items():
                is_onset = row.is_whole or row.start <= record.ledger.entries[name].last_good + 1
                record.ledger.date(name, row.steps, is_onset)

    def _date_unfelt_nan(self, episode: Episode, last_sample: int) -> None:
        """No pulse showed it. To the optimizer, a gradient that is taken out is one that has stopped."""
        names, step = episode.names, episode.first
        rows = rows_before(step, dict.fromkeys(names, last_sample), self._kept, with_finite_gradient).values()
        earliest = min(rows, key=lambda row: row.steps[-1])
        onsets = [
            onset for onset in map(self._imprints.onset, names) if onset and last_sample < onset <= step
        ]
        if earliest.is_whole or earliest.start <= last_sample + 1:
            episode.first = earliest.steps[-1]
        elif onsets:
            episode.first = min(earliest.steps[-1], max(onsets))
        else:
            episode.first, episode.is_dated = earliest.steps[-1], False


def _spent() -> None:
    """Stands for a flow that has been run, and whose inputs are gone."""
