"""Driving compiled calls: which to save, which of their steps to run again, and how to look back."""

from __future__ import annotations

import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

from gradbridge.analysis.assessment import Assessment, assess
from gradbridge.contract.watching import LazyPulse, Replayable
from gradbridge.evidence.events import Pulse
from gradbridge.evidence.measurements import Gradient
from gradbridge.evidence.observation import Observation
from gradbridge.toolkit.memory import release_freed_memory
from gradbridge.watching import schedule as limits
from gradbridge.watching.record import Record

_ONLY_IN_REPLAY = "A replay gave NaN or Inf where the compiled step did not, so its values were left out."
_SLOW_REPLAYS = "Replaying a compiled step is slow here, so fewer steps were sampled."


class Listener(Protocol):
    def attempt(self, subject: str) -> AbstractContextManager[None]: ...
    def caveat(self, sentence: str) -> None: ...
    def add(self, step: int, observation: Observation, found: Assessment, updates: int) -> None: ...


@dataclass
class _Function:
    """What its calls have shown so far."""

    calls: int = 0
    last_sample: int = 0
    level: float = 0.0
    peak: float = 0.0
    """The highest level before the present rise."""

    @property
    def is_surging(self) -> bool:
        """Whether an explosion may be under way, which would be over before the next sample."""
        return self.level > limits.SURGE * self.peak

    def record_level(self, level: float) -> None:
        level = abs(level) if math.isfinite(level) else 0.0
        if not 0 < limits.SURGE_RATE * self.level < level:
            self.peak = max(self.peak, self.level, level)
        self.level = level


@dataclass(eq=False)
class Call:
    replayable: Replayable
    function: _Function
    steps: range
    updates_before: int
    is_first: bool
    """Of its function."""
    saved: object | None = None
    measured: list[tuple[Observation, Assessment]] = field(default_factory=list)
    """Before it ran, because its inputs could not be kept."""
    pulse: LazyPulse | None = None
    is_finite: bool | None = None
    is_at_hand: bool = False
    """It was not saved, but its real inputs are still there."""

    @property
    def is_large(self) -> bool:
        return self.replayable.size > limits.MAX_SAVED_CALL_BYTES

    @property
    def can_be_held(self) -> bool:
        return self.replayable.size <= limits.MAX_SAVED_BYTES

    @property
    def can_replay(self) -> bool:
        return self.saved is not None or self.is_at_hand

    def updates_until(self, step: int) -> int:
        return self.updates_before + (step - self.steps.start) * self.replayable.updates // max(
            len(self.steps), 1
        )


class CompiledCalls:
    def __init__(self, record: Record, listener: Listener) -> None:
        self._record, self._schedule, self._listener = record, record.schedule, listener
        self._functions: dict[int, _Function] = {}
        self._kept: deque[Call] = deque()
        self._kept_bytes = 0
        self._passing: list[Call] = []
        """Those among the kept that may not outlast the next call."""
        self._started, self._sampling_seconds = time.process_time(), 0.0

    def wants(self, replayable: Replayable, first: int) -> bool:
        call = self._new(replayable, first)
        return bool(self._wanted(call)) or (call.is_large and self._schedule.traces(first))

    def begin(self, replayable: Replayable, first: int) -> Call:
        call = self._new(replayable, first)
        if len(self._functions) < limits.MAX_FUNCTIONS or not call.is_first:
            self._functions[hash(replayable.function)] = call.function
            call.function.calls += 1
        else:
            call.is_first = False  # Such as a function that is made anew in each step.
        with self._listener.attempt("A compiled step"):
            if self._is_worth_saving(call):
                call.saved = replayable.save()
            call.is_at_hand = call.saved is None and replayable.keeps_inputs
            if not call.can_replay and (wanted := self._wanted(call)):
                for each in _measure(call, [step - first for step in wanted]):
                    found = self._record.assess(first + each.index, each)
                    call.measured.append((replace(each, flow=each.flow and _spent), found))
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
        if call.can_replay:
            self._kept.append(call)
            if call.is_large or call.is_at_hand:
                self._passing.append(call)
            else:
                self._kept_bytes += replayable.size
        # Waiting for a whole loop costs little, and its inputs will not be at hand later.
        is_wanted |= call.is_at_hand and (replayable.steps > 1 or replayable.runs_behind)
        leaving = [self._kept[0]] if self._is_full else []
        is_leaving = any(callable(each.pulse) for each in (*leaving, *self._passing) if each is not call)
        return is_wanted or not callable(call.pulse) or (is_leaving and not replayable.runs_behind)

    def forget(self, latest: Call) -> None:
        """Let go of real inputs, of large ones but the latest, and of the oldest."""
        for call in [each for each in self._passing if each is not latest or each.is_at_hand]:
            self._passing.remove(call)
            self._kept.remove(call)
            call.saved, call.is_at_hand = None, False
        while self._is_full and self._kept[0] is not latest:
            self._kept_bytes -= self._kept.popleft().replayable.size

    def read(self, call: Call) -> None:
        """Take in a call's pulse, and the steps that are due or that the pulse makes worth a look."""
        pulse = call.pulse() if callable(call.pulse) else call.pulse
        call.pulse, call.is_finite = None, pulse and pulse.finite
        record, steps = self._record, call.steps
        if not steps:
            return
        call.function.record_level((pulse and pulse.level) or 0.0)
        if pulse is None or pulse.finite:
            self._take(call, self._wanted(call), steps.stop)
        elif record.episodes.current is None and record.episodes.trusts_pulses:
            self._follow_nan(call, pulse)
        else:
            record.add_pulse(steps[0], Pulse(False), of_gradients=False)
            self._take(call, self._wanted(call), steps.stop)
        if pulse is not None:
            record.add_pulse(steps[-1], pulse, of_gradients=False, steps=len(steps))

    def look_at_the_last(self) -> None:
        """The run is judged by where it stands."""
        if self._kept and (call := self._kept[-1]).steps and not self._record.episodes.is_beyond_repair:
            self._take(call, call.steps[-1:], call.steps.stop)

    @property
    def _is_full(self) -> bool:
        return len(self._kept) > limits.MAX_SAVED_CALLS or self._kept_bytes > limits.MAX_SAVED_BYTES

    def _new(self, replayable: Replayable, first: int) -> Call:
        function = self._functions.get(hash(replayable.function)) or _Function()
        steps = range(first, first + replayable.steps)
        return Call(replayable, function, steps, self._record.updates.count, not function.calls)

    def _is_worth_saving(self, call: Call) -> bool:
        if not call.is_large or self._schedule.is_asked_for(call.steps):
            return True
        if call.replayable.runs_behind:
            return call.can_be_held
        # For placing a NaN in a traced step, a copy does what a replay would, for less.
        return call.can_be_held and self._schedule.traces(call.steps.start) and not self._wanted(call)

    def _wanted(self, call: Call) -> list[int]:
        if self._record.episodes.is_beyond_repair and call.is_finite is False:
            return []
        wanted = self._schedule.samples_among(call.steps)
        if wanted and call.is_large and self._record.is_calm:
            last, can_look_back = call.function.last_sample, call.can_be_held or call.replayable.runs_behind
            if all(self._schedule.can_skip(step, last, can_look_back) for step in wanted):
                wanted = []
        if wanted and not self._schedule.undecided and self._is_over_budget():
            self._listener.caveat(_SLOW_REPLAYS)
            wanted = list(filter(self._schedule.traces, wanted))
        # There is no looking back from a NaN in a large call.
        is_last_chance = call.is_large and call.function.is_surging
        return sorted({*wanted, *call.steps[: call.is_first or is_last_chance]})

    def _is_over_budget(self) -> bool:
        share = limits.REPLAY_SHARE * (time.process_time() - self._started)
        return self._sampling_seconds > limits.FREE_REPLAY_SECONDS + share

    def _follow_nan(self, call: Call, pulse: Pulse) -> None:
        """Measure the step in which it began, the next one, and a few before."""
        record, steps = self._record, call.steps
        born = self._first_bad_step(call)
        step = steps[0] if born is None else born
        before = {step - distance for distance in limits.LOOK_BACK} | set(self._wanted(call))
        for earlier in self._kept if call.can_replay else [call]:
            self._take(earlier, sorted(each for each in before if each in earlier.steps), step)
        record.add_pulse(step, pulse if len(steps) == 1 else Pulse(False), of_gradients=False, steps=0)
        if born is None and record.episodes.current:
            record.episodes.current.born_by = steps[-1]
        self._take(call, range(step, step + 2), steps.stop)

    def _first_bad_step(self, call: Call) -> int | None:
        steps = call.steps
        if len(steps) == 1:
            return steps[0]
        if call.can_replay:
            with self._listener.attempt("A compiled loop"):
                if (pulses := call.replayable.pulses(call.saved)) is None:
                    return steps[bisect_left(steps[:-1], True, key=lambda step: self._shows(step, _is_sick))]
                # Steps before the last finite one were skipped, or they would have spoiled it.
                last_finite = max((i for i, pulse in enumerate(pulses) if pulse.finite), default=-1)
                return steps[min(last_finite + 1, len(steps) - 1)]
        return None

    def _take(self, call: Call, wanted: Sequence[int], until: int) -> None:
        """Record these steps of the call, or those that were measured before it ran."""
        first, record = call.steps.start, self._record
        ready = [pair for pair in call.measured if first + pair[0].index < until]
        del call.measured[: len(ready)]
        for observation, found in ready:
            self._add(call, observation, found)
        indices = [step - first for step in wanted if record.last_look < step < until]
        if not call.can_replay or not indices:
            return
        start = time.process_time()
        with self._listener.attempt("A compiled step"):
            for observation in _measure(call, indices):
                self._add(call, observation, record.assess(first + observation.index, observation))
        if not call.is_first and not self._schedule.traces(first):
            self._sampling_seconds += time.process_time() - start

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
        if undated := record.ledger.undated():
            self._date_zeros(*undated, step)

    def _date_zeros(self, names: Sequence[str], last_good: int, found_in: int) -> None:
        def has_no_gradient(observation: Observation) -> bool:
            gradients = [(observation.gradients or {}).get(name) for name in names]
            return not any(isinstance(gradient, Gradient) and gradient.norm for gradient in gradients)

        kept_from = self._kept[0].steps.start if self._kept else found_in
        steps = range(max(last_good + 1, kept_from), found_in)
        first = steps.start + bisect_left(steps, True, key=lambda step: self._shows(step, has_no_gradient))
        is_exact = first > steps.start or kept_from <= last_good + 1
        self._record.ledger.date(names, min(first, found_in), is_exact, (found_in - first).bit_length())

    def _shows(self, step: int, symptom: Callable[[Observation], bool]) -> bool:
        calls = (call for call in self._kept if step in call.steps)
        return any(
            symptom(each) for c in calls for each in c.replayable.measure(c.saved, [step - c.steps.start])
        )


def _measure(call: Call, indices: Sequence[int]) -> list[Observation]:
    """The first replay of a function compiles it again."""
    if call.is_first:
        release_freed_memory()
    observations = list(call.replayable.measure(call.saved, indices))
    if call.is_first:
        release_freed_memory()
    return observations


def _spent() -> None:
    """Stands for a flow that has been run, and whose inputs are gone."""


def _is_sick(observation: Observation, with_weights: bool = True) -> bool:
    numbers = [g.norm for g in (observation.gradients or {}).values() if isinstance(g, Gradient)]
    numbers += (observation.losses or {}).values()
    numbers += [weight.norm for weight in (observation.weights or {}).values() if with_weights]
    return not all(map(math.isfinite, numbers))
