"""The course of the run: the loss and the norms of the recent steps."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

_RECENT_STEPS = 512


class Point(NamedTuple):
    """The finite numbers of one step. Those that it did not show are None."""

    step: int
    loss: float | None = None
    norm: float | None = None
    """Of the whole gradient."""
    weights: float | None = None
    """The norm of all weights, at the latest sample."""
    level: float | None = None
    """The sum or norm of the weights that a compiled step wrote, without its sign."""


class Curve:
    def __init__(self) -> None:
        self.recent: deque[Point] = deque(maxlen=_RECENT_STEPS)
        self.first = self.latest = Point(0)
        """The first value of each number that was not zero, and its latest."""
        self.least_loss, self.largest_loss = math.inf, -math.inf

    def add(self, step: int, **numbers: float | None) -> None:
        known: dict[str, Any] = {key: n for key, n in numbers.items() if n is not None and math.isfinite(n)}
        if "loss" in known:
            self.least_loss = min(self.least_loss, known["loss"])
            self.largest_loss = max(self.largest_loss, known["loss"])
        if new := {key: number for key, number in known.items() if not getattr(self.first, key)}:
            self.first = self.first._replace(**new)
        self.latest = self.latest._replace(step=step, **known)
        # A step may be checked and sampled too.
        if self.recent and step <= self.recent[-1].step:
            self.recent[-1] = self.recent[-1]._replace(**known)
        else:
            self.recent.append(Point(step, **{"weights": self.latest.weights, **known}))

    def has_fallen_to(self, share: float) -> bool:
        """Whether the loss is at most this share of its first value."""
        return self.latest.loss is not None and abs(self.latest.loss) <= share * abs(self.first.loss or 0.0)
