"""A row of steps with NaN or Inf, and whether it counts as a fault."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gradbridge.analysis.assessment import Judgement
from gradbridge.analysis.fault import Fault

# How many steps in a row make an episode stand. A loss scaler overflows on purpose until its scale fits.
STREAK, SCALED_STREAK = 3, 30
COLLAPSED_SCALE = 2.0**-10
# A scaler that the script has written itself shows in a loss this large, which falls so much in each step.
_SCALED_LOSS, _BACKING_OFF = 64, 0.75
# Without a gradient, momentum moves a weight by less than this share of the step before.
_COASTING = 0.95


@dataclass
class Episode:
    first: int
    is_dated: bool
    """Whether the step before `first` is known to have been finite."""
    last: int = 0
    born_by: int | None = None
    """If its first pulse stood for a whole loop, the last step of that."""
    is_confirmed: bool = False
    """An observation has shown what a pulse said."""
    is_scaled: bool = False
    is_guarded: bool = False
    """The script's compiled step tests for NaN itself."""
    is_unfelt: bool = False
    """It began where no pulse reaches: in weights that they leave out, or in some round of a loop."""
    is_hopeless: bool = False
    """No smaller loss scale would help: the scale is below 1, or the loss itself is NaN."""
    has_collapsed: bool = False
    """The loss scale is so small that finite gradients may only have underflowed."""
    has_spoiled_weights: bool = False
    is_felt_in_weights: bool = False
    """A pulse has found it in what the update wrote."""
    has_exploded: bool = False
    began_with_finite_gradients: bool = False
    fault: Fault | None = None
    is_settled: bool = False
    """No later step can place it better."""
    born_in: dict[str, Judgement] = field(default_factory=dict)
    spread_to: dict[str, Judgement] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    """The parameters that it is known to concern."""
    turns_of_others: set[int] = field(default_factory=set)
    """Finite steps since it began, in which none of those took part."""
    learning: set[str] = field(default_factory=set)
    """Those among them that go on learning, from what the script leaves of their gradient."""
    _first_loss: float | None = None
    _first_speeds: dict[str, tuple[int, float]] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.last - self.first + 1 - sum(step <= self.last for step in self.turns_of_others)

    @property
    def stands(self) -> bool:
        needed = SCALED_STREAK if self.is_scaled and not self.is_hopeless else STREAK
        return self.has_spoiled_weights or self.length >= needed

    @property
    def may_be_false(self) -> bool:
        """A compiled step may return a NaN that is no loss and no weight."""
        is_doubted = self.began_with_finite_gradients and not (self.is_confirmed or self.is_felt_in_weights)
        return is_doubted and self.length == 1

    @property
    def is_harmless(self) -> bool:
        return bool(self.names) and self.names <= self.learning and not self.has_spoiled_weights

    def record_loss(self, loss: float) -> None:
        """Of its latest step."""
        first = self._first_loss = self._first_loss or loss
        is_falling = self.length >= STREAK and 0 < loss < first * _BACKING_OFF ** (self.length - 1)
        self.is_scaled |= is_falling and _SCALED_LOSS <= first < math.inf

    def record_growth(self, since: int, speeds: Mapping[str, float]) -> None:
        """Of the weights that have moved after that step in a way that decay does not explain."""
        for name in self.names & speeds.keys() if since >= self.first else ():
            start, speed = self._first_speeds.setdefault(name, (since, speeds[name]))
            if self.first == 1 or speeds[name] > speed * _COASTING ** (since - start):
                self.learning.add(name)
