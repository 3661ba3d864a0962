"""When a watch looks at a step, and how closely. Every such number is here."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

DEFAULT_STEPS = 10
# A parameter that is unused or zero for this many steps may still be waiting for the right batch.
PATIENCE = 100
# A run that is cut short after so many steps has shown whether it updates its weights.
LONG_RUN = 300
# One that goes on is told so only when accumulating 1,024 batches would have come to an update.
LONGEST_ACCUMULATION = 1100
# The gaps between samples are primes, so that they meet every phase of an alternating schedule.
EARLY_GAP, EARLY_STEPS, LATE_GAP = 7, 50, 29
# A sample of a compiled step costs a replay, so in a long run these lie further apart.
REPLAY_GAP = 97
MAX_RETRACES = 20
# A suspicion that arises later is followed at the early gap for so many steps, so many times in a run.
SUSPECTED_STEPS, MAX_SUSPICIONS = 70, 5
# Steps that are checked out of turn: these, and one in every so many steps.
FREE_CHECKS, STEPS_FOR_A_CHECK = 300, 50
FIRST_UPDATES = 10
"""How many updates of each optimizer are inspected. After them, those that follow a checked step are."""

# The inputs of compiled calls are kept, so that the step in which a fault began can be run again. A larger
# call is held only until the next, and only where that spares a replay or a wait for its pulse.
MAX_SAVED_CALL_BYTES, MAX_SAVED_BYTES, MAX_SAVED_CALLS = 4 << 20, 32 << 20, 128
# A larger loop's inputs go to a file, which outlasts so many more calls: it takes those to show a zero.
STORED_CALLS = 3
# One file may take this share of the free space, and is expected to be written at this speed.
DISK_SHARE, STORED_BYTES_A_SECOND = 0.1, 500e6
# After so many steps, a calm run spaces out the replays of a call that is too large to save.
CLOSE_REPLAYS = 3
# It is also replayed while its weights grow by the first factor a call, past the second times their peak.
SURGE_RATE, SURGE = 1.1, 3
LOOK_BACK = (32, 16, 8, 4, 2, 1)
"""How many steps before a NaN are measured, to see whether an explosion led up to it."""
MAX_SAMPLES_OF_A_CALL, MAX_FUNCTIONS = 24, 50
# Routine replays may take so long, and this share of the run. So may the storing of inputs.
FREE_SECONDS, SHARE_OF_THE_RUN = 10.0, 0.05
MAX_UNREAD_PULSES = 128
VAIN_FAILURES = 10
"""A compiled function's calls that raise are searched for a NaN, until so many have shown nothing new."""
MAX_HISTORY = 64


class Allowance:
    """The processor time that one kind of routine work may take."""

    def __init__(self) -> None:
        self._started, self._spent = time.process_time(), 0.0

    def covers(self, seconds: float) -> bool:
        return self._spent + seconds <= FREE_SECONDS + SHARE_OF_THE_RUN * (
            time.process_time() - self._started
        )

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.process_time()
        yield
        self._spent += time.process_time() - start


class Schedule:
    def __init__(self, steps: int, trace_at: Collection[int] = ()) -> None:
        self._first, self._trace_at = steps, frozenset(trace_at)
        self.window = steps
        """The last of the first traced steps. It grows while an optimizer awaits its turn."""
        self.undecided = False
        """Whether the next steps will settle something, so that each is worth a check."""
        self._retraced = self._suspected = range(0)
        self._retraces = self._suspicions = self._extra_checks = 0

    def is_due(self, step: int, replay: bool = False) -> bool:
        """Whether the step is sampled whatever has been seen."""
        gap = EARLY_GAP if step <= EARLY_STEPS else REPLAY_GAP if replay and step > LONG_RUN else LATE_GAP
        return step <= self._first or step in self._trace_at or step % gap == 1

    def traces(self, step: int) -> bool:
        return step <= self.window or step in self._retraced or step in self._trace_at

    def sizes(self, step: int) -> bool:
        return step == 1 or step in self._retraced[:2] or step in self._trace_at

    def checks(self, step: int, replay: bool = False) -> bool:
        is_planned = self.is_due(step, replay) or self.traces(step) or step in self._suspected
        return is_planned or (self.undecided and self.can_afford(step))

    def can_skip(self, step: int, last: int, can_look_back: bool) -> bool:
        """Whether a calm run can do without this sample, when its last one was of step `last`.

        The first steps are where most NaNs begin, so they are skipped only if one could still be placed.
        """
        is_spare = can_look_back and CLOSE_REPLAYS < step < self.window and step not in self._trace_at
        return (is_spare or not self.traces(step)) and step < min(2 * last, last + 2 * LATE_GAP)

    def can_afford(self, step: int) -> bool:
        return self._extra_checks < FREE_CHECKS + step // STEPS_FOR_A_CHECK

    def count_check(self, step: int) -> None:
        self._extra_checks += not self.is_due(step) and not self.traces(step)

    def retrace(self, after: int) -> None:
        """Trace the next steps, as something was seen that a trace could explain."""
        if after + 1 not in self._retraced and self._retraces < MAX_RETRACES:
            self._retraces += 1
            self._retraced = range(after + 1, after + 1 + self._first)

    def suspect(self, step: int) -> None:
        """Sample often enough to settle what this step has shown, even if the run ends soon."""
        if step not in self._suspected and self._suspicions < MAX_SUSPICIONS:
            self._suspicions += 1
            self._suspected = range(step + EARLY_GAP, step + SUSPECTED_STEPS + 1, EARLY_GAP)

    def is_tracing_over(self, step: int) -> bool:
        return step >= self.window and step + 1 not in self._retraced

    def is_asked_for(self, steps: range) -> bool:
        return any(step in steps for step in self._trace_at)

    def may_stop(self, step: int) -> bool:
        return step >= max([self.window, *self._trace_at])

    def samples_among(self, steps: range) -> list[int]:
        """A bounded choice from the steps of one compiled call, however long its loop is."""
        asked = [step for step in self._trace_at if step in steps]
        early = [step for step in steps[: self.window + PATIENCE] if self.checks(step, replay=True)]
        if len(steps) <= REPLAY_GAP:
            # A later step of a call can only be reached by replaying those before it.
            is_urgent = self.undecided or any(map(self.traces, early))
            return early if is_urgent else list(steps[: bool(early)])
        gap = max(LATE_GAP, len(steps) // MAX_SAMPLES_OF_A_CALL | 1)
        return sorted({*asked, *early, *steps[::-gap]})
