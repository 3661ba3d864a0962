"""What the core knows of a compiled function, and of one of its calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from gradbridge.analysis.assessment import Assessment
from gradbridge.contract.watching import LazyPulse, Replayable
from gradbridge.evidence.events import Pulse
from gradbridge.evidence.observation import Observation
from gradbridge.toolkit.memory import release_freed_memory
from gradbridge.watching import schedule as limits


@dataclass
class Function:
    """What its calls have shown so far."""

    calls: int = 0
    failures: int = 0
    last_sample: int = 0
    level: float = 0.0
    first_level: float | None = None
    peak: float = 0.0
    """The highest level before the present rise."""
    turns: dict[str, int] = field(default_factory=dict)
    """For each parameter, the index of the first step of a call that was seen to have it."""
    indices: set[int] = field(default_factory=set)
    """Of the steps that have no parameter in common with another."""

    @property
    def is_surging(self) -> bool:
        """Whether an explosion may be under way, which would be over before the next sample."""
        return self.level > limits.SURGE * self.peak

    def record_level(self, level: float) -> None:
        level = abs(level) if math.isfinite(level) else 0.0
        if not 0 < limits.SURGE_RATE * self.level < level:
            self.peak = max(self.peak, self.level, level)
        self.level = level

    def with_masks_excused(self, pulse: Pulse) -> Pulse:
        """For weights that hold Inf from the start, as a mask does. A NaN still changes their level."""
        if self.first_level is None:
            self.first_level = pulse.level
        numbers = [pulse.loss or 0.0, *(pulse.norms or {}).values()]
        is_same = pulse.level == self.first_level and math.isinf(pulse.level or 0.0)
        return pulse._replace(finite=True) if is_same and all(map(math.isfinite, numbers)) else pulse

    def record_turn(self, index: int, names: Collection[str]) -> None:
        if names and {self.turns.setdefault(name, index) for name in names} == {index}:
            self.indices.add(index)


@dataclass(eq=False)
class Call:
    replayable: Replayable
    function: Function
    steps: range
    updates_before: int
    is_first: bool
    """Of its function."""
    saved: object | None = None
    stored: Callable[[], object] | None = None
    """Reads its inputs back from a file. That takes memory, so only a fault is worth it."""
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
    def is_loop(self) -> bool:
        """Whether a parameter may have several steps in it. In a GAN's call each has one."""
        return len(self.steps) > max(1, len(self.function.indices))

    @property
    def can_be_held(self) -> bool:
        return self.replayable.size <= limits.MAX_SAVED_BYTES

    @property
    def can_replay(self) -> bool:
        return self.saved is not None or self.is_at_hand

    @property
    def can_recall(self) -> bool:
        return self.can_replay or self.stored is not None

    def updates_until(self, step: int) -> int:
        return self.updates_before + (step - self.steps.start) * self.replayable.updates // max(
            len(self.steps), 1
        )

    def inputs(self) -> object | None:
        """As the replayable takes them."""
        return self.saved if self.can_replay or self.stored is None else self.stored()

    def measure(self, steps: Sequence[int]) -> list[Observation]:
        """The first replay of a function compiles it again."""
        if self.is_first:
            release_freed_memory()
        indices = [step - self.steps.start for step in steps]
        observations = list(self.replayable.measure(self.inputs(), indices))
        if self.is_first:
            release_freed_memory()
        return observations
