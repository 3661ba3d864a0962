"""When a gradient stopped, read from what it leaves behind in a compiled step that cannot be run again.

Without a gradient an optimizer's moment shrinks by the same factor in each step, and a weight that has no
moment stands still. That only dates a zero, and asks for the sample that has to show it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

ROUNDING = 1e-5
"""Factors that lie closer than this are the same, unless one is exactly 1."""
# A gradient that fades leaves no mark long before it is zero, so only so large a change dates anything.
JUMP_TO_DECAY, JUMP_TO_REST = 1e-3, 4e-6
PAUSE, PAUSE_OF_LOOP = 7, 2
"""So many calls with one factor are not worth a sample. A loop cannot wait long, but two may be chance."""


@dataclass(slots=True)
class _Trail:
    imprint: float = math.nan
    factor: float = math.nan
    since: int = 0
    """The first step with this factor."""
    calls: int = 0
    """How many have had it."""
    is_abrupt: bool = False
    is_of_loop: bool = False
    is_deaf: bool = False
    """It has stood still in spite of a gradient, or been cleared, as happens in accumulation."""

    @property
    def is_coasting(self) -> bool:
        return self.calls > 1 and self.is_abrupt and not self.is_deaf

    @property
    def pause(self) -> int:
        """For how many calls it has been coasting, if that may be worth a sample."""
        is_long = self.calls > (PAUSE_OF_LOOP if self.is_of_loop else PAUSE)
        return self.calls if self.is_abrupt and is_long else 0

    def factor_to(self, imprint: float, steps: int) -> float:
        if imprint == 0:  # One that was coasting has underflowed, or been cleared.
            return self.factor if self.is_coasting or self.factor == 1 else 0.0
        return float(abs(imprint / self.imprint) ** (1 / steps)) if self.imprint else math.nan


class Imprints:
    def __init__(self) -> None:
        self._trails: dict[str, _Trail] = {}
        self._longest_pause = 0
        self.latest_onset = 0
        """From this step on, some parameter has been coasting for longer than a pause would explain."""

    def record(self, imprints: Mapping[str, float], steps: range, turns: Mapping[str, int] | None) -> None:
        """`turns` has the index of each parameter's step in the call. It is None for a loop."""
        for name, imprint in imprints.items():
            trail = self._trails.get(name) or self._trails.setdefault(name, _Trail())
            factor = trail.factor_to(imprint, len(steps) if turns is None else 1)
            trail.is_deaf |= trail.imprint == 0 and imprint != 0 and trail.is_abrupt
            jump, is_still = abs(factor - trail.factor), factor == 1
            if jump == 0 or (jump < ROUNDING and not is_still and trail.factor != 1):
                trail.calls += 1
                if trail.pause > 2 * self._longest_pause:
                    self.latest_onset = max(self.latest_onset, trail.since)
            else:
                self._longest_pause = max(self._longest_pause, trail.pause)
                trail.since, trail.calls = steps.start + (turns.get(name, 0) if turns else 0), 1
                trail.is_abrupt = factor <= 1 and jump >= (JUMP_TO_REST if is_still else JUMP_TO_DECAY)
                trail.is_of_loop = turns is None
            trail.imprint, trail.factor = imprint, factor

    def had_a_gradient(self, names: Iterable[str]) -> None:
        """In the call that was recorded last."""
        for trail in filter(None, map(self._trails.get, names)):
            trail.is_deaf |= trail.factor in (0, 1)

    def onset(self, name: str) -> int | None:
        """The step since which the parameter has shown no sign of a gradient, if that is known exactly."""
        trail = self._trails.get(name)
        return trail.since if trail and trail.is_coasting and not trail.is_of_loop else None
