"""Driving compiled calls: which of their steps to run again, and how to look back."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol

from gradbridge.analysis.assessment import Assessment, assess
from gradbridge.contract.watching import Replayable
from gradbridge.evidence.events import Pulse
from gradbridge.evidence.measurements import Gradient
from gradbridge.evidence.observation import Observation
from gradbridge.watching import schedule as limits
from gradbridge.watching.calls import Call, Function
from gradbridge.watching.imprints import Imprints
from gradbridge.watching.keeping import Keeper
from gradbridge.watching.record import Record

_ONLY_IN_REPLAY = "A replay gave NaN or Inf where the compiled step did not, so its values were left out."
_SLOW_REPLAYS = "Replaying a compiled step is slow here, so fewer steps were sampled."
_STRETCH = 8
"""So many steps without a gradient are seldom a pause."""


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

    def forget(self, latest: Call) -> None:
        self._kept.forget(latest)

    def read(self, call: Call) -> None:
        """Take in a call's pulse, and the steps that are due or that the pulse makes worth a look."""
        pulse = call.pulse() if callable(call.pulse) else call.pulse
        call.pulse, call.is_finite = None, pulse and pulse.finite
        record, steps = self._record, call.steps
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
            record.add_pulse(steps[-1], pulse, of_gradients=False, steps=len(steps))

    def look_at_the_last(self) -> None:
        """The run is judged by where it stands."""
        calls = self._kept.calls
        if calls and (call := calls[-1]).steps and not self._record.episodes.is_beyond_repair:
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
        record.add_pulse(step, pulse if len(steps) == 1 else Pulse(False), of_gradients=False, steps=0)
        if not onsets and record.episodes.current:
            record.episodes.current.born_by = steps[-1]
            record.is_opaque |= call.can_recall
        self._take(call, range(step, step + 2), steps.stop, recalls=True)

    def _onsets(self, call: Call, pulse: Pulse) -> list[int]:
        """Where each row of steps with NaN or Inf begins. All but the last were skipped, or accumulated."""
        steps, turns = call.steps, call.function.turns
        if len(steps) == 1:
            return [steps[0]]
        if call.can_recall:
            with self._listener.attempt("A compiled loop"):
                if (pulses := call.replayable.pulses(call.inputs())) is None:
                    return _bisected(call)
                finite = [True, *(each.finite for each in pulses)]
                onsets = [
                    step
                    for step, *pair in zip(steps, finite, finite[1:], strict=False)
                    if pair == [True, False]
                ]
                return [*onsets, steps[-1]] if finite[-1] else onsets
        spoiled = (name for name, imprint in (pulse.imprints or {}).items() if not math.isfinite(imprint))
        return [] if call.is_loop else sorted(steps[turns[name]] for name in spoiled if name in turns)[:1]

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
                self._add(call, observation, record.assess(first + observation.index, observation))

    def _add(self, call: Call, observation: Observation, found: Assessment) -> None:
        record, step = self._record, call.steps.start + observation.index
        # A loss scaler or a guard keeps the results finite by skipping the update.
        is_skipped = call.replayable.was_skipped or observation.scale is not None
        is_skipped |= record.motions.are_unchanged(observation.weights or {})
        if call.is_finite and _is_sick(observation, with_weights=False) and not is_skipped:
            self._listener.caveat(_ONLY_IN_REPLAY)
            observation = replace(observation, gradients=None, losses=None, flow=None)
            found = assess(observation)
        self._listener.add(step, observation, found, call.updates_until(step))
        call.function.last_sample = step
        call.function.record_turn(observation.index, found.judgements)
        self._imprints.had_a_gradient(_with_gradient(observation))
        if undated := record.ledger.undated():
            self._date_zeros(undated, step)

    def _date_zeros(self, last_seen: Mapping[str, int], found_in: int) -> None:
        """Go back step by step. Halving would take an earlier pause for the onset."""
        ledger, zeros = self._record.ledger, {name: [found_in] for name in last_seen}
        steps = range(max(min(last_seen.values()) + 1, self._kept.unbroken_since(found_in)), found_in)
        steps = self._narrowed(steps, zeros)
        for step, observation in self._replays_backwards(steps):
            for name in _with_gradient(observation) & zeros.keys():
                ledger.date(name, zeros.pop(name), is_onset=True)
            if not zeros:
                return
            for name in {parameter.name for parameter in observation.parameters} & zeros.keys():
                zeros[name].append(step)
        for name, seen in zeros.items():
            ledger.date(name, seen, is_onset=steps.start <= ledger.entries[name].last_good + 1)

    def _narrowed(self, steps: range, names: Collection[str]) -> range:
        """The samples of a very long loop lie too far apart to walk, so halve by stretches of steps."""

        def is_silent(start: int) -> bool:
            stretch = self._replays_backwards(range(start, min(start + _STRETCH, steps.stop)))
            return all(_with_gradient(observation).isdisjoint(names) for _, observation in stretch)

        if len(steps) <= limits.MAX_SAVED_CALLS:
            return steps
        onset = bisect_left(steps, True, key=is_silent)
        return steps[max(onset - _STRETCH, 0) : onset + 4 * _STRETCH]

    def _replays_backwards(self, steps: range) -> Iterator[tuple[int, Observation]]:
        for call in reversed(list(self._kept.calls)):
            left, count = range(max(steps.start, call.steps.start), min(steps.stop, call.steps.stop)), 1
            while left:  # A loop runs from its start for each batch, so the batches grow.
                for observation in reversed(call.measure(left[-count:])):
                    yield call.steps.start + observation.index, observation
                left, count = left[:-count], 4 * count


def _bisected(call: Call) -> list[int]:
    """The first step that is not finite, if the one before it can be seen to be."""
    steps = call.steps
    index = bisect_left(steps[:-1], True, key=lambda step: any(map(_is_sick, call.measure([step]))))
    is_seen = not index or any(each.gradients for each in call.measure([steps[index - 1]]))
    return [steps[index]] if is_seen else []


def _with_gradient(observation: Observation) -> set[str]:
    gradients = (observation.gradients or {}).items()
    return {name for name, gradient in gradients if isinstance(gradient, Gradient) and gradient.norm}


def _spent() -> None:
    """Stands for a flow that has been run, and whose inputs are gone."""


def _is_sick(observation: Observation, with_weights: bool = True) -> bool:
    numbers = [g.norm for g in (observation.gradients or {}).values() if isinstance(g, Gradient)]
    numbers += (observation.losses or {}).values()
    numbers += [weight.norm for weight in (observation.weights or {}).values() if with_weights]
    return not all(map(math.isfinite, numbers))
