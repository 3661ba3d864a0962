"""Batches whose gradient is thrown away, between updates that take only the last."""

from __future__ import annotations

from collections import Counter, deque

from gradbridge.evidence.events import Handling
from gradbridge.evidence.location import Location, site_of

# How many of the first steps must show it. Updating with every second batch gives as many in ten.
_WASTED_STEPS = 4


class Waste:
    """A line search moves the weights between its calls, and an attack has a line of its own."""

    def __init__(self) -> None:
        self._unused: Handling | None = None
        self._times_unused = 0
        self._idle: Counter[object] = Counter()
        """By the gradient call's line, the steps that the same call followed at the same weights."""
        self._latest: tuple[int, int, object] = (0, 0, None)
        self._marks = deque([(0, 0)], maxlen=2)
        """Steps with their count of updates. The older lies at least half the run back."""

    def record_unused(self, handling: Handling) -> None:
        self._unused, self._times_unused = handling, self._times_unused + 1

    def record_step(self, step: int, updates: int, call: Location | None, has_moved: bool) -> None:
        """Of a finite step. `updates` came before it."""
        site = site_of(call)
        if call and not has_moved and self._latest == (step - 1, updates, site):
            self._idle[site] += 1
        self._latest = step, updates, site
        if step >= 2 * self._marks[-1][0]:
            self._marks.append((step, updates))

    def standing(self, steps: int, updates: int) -> Handling | None:
        """What throws the gradients away, if the run still has two steps or more for each update."""
        since, updates_then = self._marks[0]
        is_lasting = updates and 2 * (updates - updates_then - 1) <= steps - since
        is_seen = min(self._times_unused, self._idle[self._latest[2]]) >= _WASTED_STEPS
        return self._unused if is_lasting and is_seen else None
