"""Totals of the gradient's size: for how long it has been tiny, or its units silent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradbridge.analysis.magnitudes import LEAST_UNITS, MOSTLY_SILENT, TINY_NORM, TINY_SHARE, Magnitudes
from gradbridge.evidence.weights import Silence

STUCK_SPEED = 1e-4
"""A weight with a tiny gradient is stuck if it moves this much slower than the fastest."""


class Streak(NamedTuple):
    """Samples in a row."""

    first: int
    last: int
    samples: int


class SilentUnits(NamedTuple):
    """A gradient in which most units have been silent since some step."""

    since: int
    counts: list[Any]
    """For each unit on each axis, in how many samples in a row."""

    def share(self, samples: int) -> float:
        """Of the units that have been silent for so many samples."""
        return max(float((counts >= samples).mean()) for counts in self.counts)


@dataclass
class Sizes:
    traced: Magnitudes = field(default_factory=Magnitudes)
    """The lines that traced steps suspect of shrinking the gradient, blowing it up or silencing units."""
    traces: int = 0
    flat_traces: int | None = 0
    """In how many of those a derivative was flat. None once it was not."""
    tiny: dict[str, Streak] = field(default_factory=dict)
    stuck: dict[str, Streak] = field(default_factory=dict)
    silent: dict[str, SilentUnits] = field(default_factory=dict)
    _speeds: dict[str, float] = field(default_factory=dict)
    """The greatest since the parameter last had a gradient, because optimizers may take turns."""

    def add_trace(self, found: Magnitudes) -> None:
        traced = self.traced
        traced.shrinking |= found.shrinking
        traced.activations |= found.activations
        if not self.traces:  # Later, weights that an update has blown up would pass for the cause.
            traced.growing = found.growing
        self.traces += 1
        if self.flat_traces is not None and (found.flat_derivatives or self.flat_traces):
            self.flat_traces = self.flat_traces + 1 if found.flat_derivatives else None
            traced.flat_derivatives = found.flat_derivatives

    def add_sample(
        self,
        step: int,
        norms: Mapping[str, float],
        speeds: Mapping[str, float],
        silence: Mapping[str, Silence],
    ) -> None:
        limit = max(TINY_SHARE * max(norms.values(), default=0.0), TINY_NORM)
        slow = STUCK_SPEED * max(speeds.values(), default=0.0)
        self._speeds |= {name: max(speed, self._speeds.get(name, 0.0)) for name, speed in speeds.items()}
        for name, norm in norms.items():
            is_tiny, speed = norm <= limit, self._speeds.pop(name, None)
            _extend(self.tiny, name, step, is_tiny)
            if not is_tiny or speed is not None:
                _extend(self.stuck, name, step, is_tiny and (speed or 0.0) <= slow)
            if norm and name in silence:
                self._add_silence(name, step, silence[name])

    def _add_silence(self, name: str, step: int, silence: Silence) -> None:
        axes = [axis for axis in silence if len(axis) >= LEAST_UNITS]
        earlier = self.silent.pop(name, None)
        if not any(axis.sum() > MOSTLY_SILENT * len(axis) for axis in axes):
            return
        if earlier is None or list(map(len, earlier.counts)) != list(map(len, axes)):
            earlier = SilentUnits(step, [axis.astype("uint8") * 0 for axis in axes])
        # A count stops short of the largest byte, so that it cannot wrap round.
        counts = [(n.clip(0, 254) + 1) * axis for n, axis in zip(earlier.counts, axes, strict=True)]
        self.silent[name] = SilentUnits(earlier.since, counts)


def _extend(streaks: dict[str, Streak], name: str, step: int, holds: bool) -> None:
    if holds:
        first, _, samples = streaks.get(name, (step, step, 0))
        streaks[name] = Streak(first, step, samples + 1)
    else:
        streaks.pop(name, None)
