"""Which inputs of compiled calls are kept, where, and for how long."""

from __future__ import annotations

from collections import deque

from gradbridge.debug import swallowed
from gradbridge.toolkit.shelf import Shelf, free_bytes
from gradbridge.watching import schedule as limits
from gradbridge.watching.calls import Call
from gradbridge.watching.schedule import Allowance, Schedule


class Keeper:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.calls: deque[Call] = deque()
        """Those that can still be run again, in order."""
        self._saved_bytes = 0
        self._passing: list[Call] = []
        """Those among them that are too large to stay."""
        self._storing: Allowance | None = Allowance()
        """None once it has run out, or a file could not be written."""

    def wants(self, call: Call) -> bool:
        """Whether it may keep a large call's inputs."""
        return call.is_large and (self._schedule.traces(call.steps.start) or self._is_worth_storing(call))

    def store(self, call: Call) -> None:
        """The pulse of a loop stands for many steps, so only its inputs can tell in which a fault began."""
        if allowance := self._is_worth_storing(call) and self._storing:
            with swallowed("storing the inputs of a loop"), allowance.spending():
                self._storing = None
                if call.replayable.size < limits.DISK_SHARE * free_bytes():
                    call.stored = call.replayable.store(Shelf().put)
                    self._storing = allowance
            # To store only some calls would cost as much, and seldom be of use.
            if not allowance.covers(call.replayable.size / limits.STORED_BYTES_A_SECOND):
                self._storing = None

    def save(self, call: Call, is_sampled: bool) -> None:
        if self._is_worth_saving(call, is_sampled):
            call.saved = call.replayable.save()
        call.is_at_hand = call.saved is None and call.replayable.keeps_inputs

    def add(self, call: Call) -> None:
        if call.can_recall:
            self.calls.append(call)
            if call.is_large or call.is_at_hand:
                self._passing.append(call)
            else:
                self._saved_bytes += call.replayable.size

    def leaving(self) -> list[Call]:
        """Those that `forget` may let go of."""
        return [self.calls[0], *self._passing] if self._is_full else self._passing

    def forget(self, latest: Call) -> None:
        """Let go of real inputs, of large ones but the latest, and of the oldest."""
        for call in list(self._passing):
            if call is not latest or call.is_at_hand:
                call.saved, call.is_at_hand = None, False
            is_light = call.replayable.size_once_stored <= limits.MAX_SAVED_BYTES / limits.STORED_CALLS
            if not is_light or call not in self._passing[-limits.STORED_CALLS :]:
                call.stored = None
            if not call.can_recall:
                self._drop(call)
        while self._is_full and self.calls[0] is not latest:
            self._drop(self.calls[0])

    def unbroken_since(self, step: int) -> int:
        """The first step from which all up to this one can be run again."""
        for call in reversed(self.calls):
            if call.steps.start < step <= call.steps.stop:
                step = call.steps.start
        return step

    def _drop(self, call: Call) -> None:
        self.calls.remove(call)
        if call in self._passing:
            self._passing.remove(call)
        else:
            self._saved_bytes -= call.replayable.size

    @property
    def _is_full(self) -> bool:
        return len(self.calls) > limits.MAX_SAVED_CALLS or self._saved_bytes > limits.MAX_SAVED_BYTES

    def _is_worth_storing(self, call: Call) -> bool:
        size = call.replayable.size
        return (
            call.is_large
            and call.is_loop
            and not (call.is_first and call.replayable.keeps_inputs)  # It may well be the whole run.
            and self._storing is not None
            and self._storing.covers(size / limits.STORED_BYTES_A_SECOND)
        )

    def _is_worth_saving(self, call: Call, is_sampled: bool) -> bool:
        if not call.is_large or self._schedule.is_asked_for(call.steps):
            return True
        if call.replayable.runs_behind or (call.is_loop and not self._is_worth_storing(call)):
            return call.can_be_held
        # For placing a NaN in a traced step, a copy does what a replay would, for less.
        is_of_use = call.is_loop or not is_sampled
        return call.can_be_held and self._schedule.traces(call.steps.start) and is_of_use
