"""Is the gradient usable? A suspicion from its magnitudes becomes a warning once the run shows harm."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradbridge.analysis.fault import Conclusion, Fault
from gradbridge.analysis.magnitudes import (
    LEAST_UNITS,
    MOSTLY_SILENT,
    TINY_NORM,
    TINY_SHARE,
    Magnitudes,
    Slope,
    grouped,
)
from gradbridge.analysis.motion import Motions
from gradbridge.evidence.weights import Silence

# A weight is stuck if it moves this much slower than the fastest, in so many samples in a row.
_STUCK_SPEED, _STUCK_SAMPLES = 1e-4, 5
# A fault that begins after the first steps must also last this many steps.
_LASTING = 50
_DEAD_SAMPLES, _MOSTLY_DEAD = 8, 0.85
# Units take turns if those samples have so many times more live ones than the latest alone.
_TURNS = 4
# A run whose loss has fallen to these shares of its first value has learnt, and has converged.
_LEARNT, _CONVERGED = 0.1, 1e-3
# A bias alone can take it that far from a poor start, so a layer may stop beside others only at this share.
_EXACT = 1e-6
_DECAYED = 1e-4
# A run has diverged when all three have grown by these factors.
_NORM_GROWTH, _LOSS_GROWTH, _WEIGHT_GROWTH = 1e4, 1e2, 10
_HUGE_WEIGHTS = 1e6
_REMEMBERED_STEPS, _DIP_STEPS = 512, 10


class _Point(NamedTuple):
    step: int
    norm: float
    weights: float
    """Their norm at the last look."""


class Explosion(NamedTuple):
    step: int
    """In which the growth began."""
    story: str
    slope: Slope | None
    """If it was the layers that multiplied the gradient, before any update did."""


@dataclass
class _Streak:
    first: int
    last: int
    samples: int = 0


class Trends:
    def __init__(self) -> None:
        self.first_loss: float | None = None
        self.loss: float | None = None
        """The latest that was finite."""
        self._least_loss, self._largest_loss = math.inf, -math.inf
        self._first_norm = 0.0
        self._norms: deque[_Point] = deque(maxlen=_REMEMBERED_STEPS)
        self._weights = (0.0, 0.0)
        """The norm of all weights, at the first look and at the last finite one."""
        self._seen = Magnitudes()
        self._flat_steps: int | None = 0
        """In how many steps a derivative was flat. None once it was not."""
        self._tiny: dict[str, _Streak] = {}
        self._stuck: dict[str, _Streak] = {}
        self._speeds: dict[str, float] = {}
        """The greatest since the parameter last had a gradient: optimizers may take turns."""
        self._silent: dict[str, list[Any]] = {}
        """For each unit on each axis, in how many samples in a row it had no gradient."""
        self._silent_since: dict[str, int] = {}
        self._asked: set[str] = set()
        self._suspects: set[str] = set()

    @property
    def wants_magnitudes(self) -> bool:
        """Whether a traced step should be examined for them though the schedule does not say so."""
        return self._flat_steps is not None and 0 < self._flat_steps < _STUCK_SAMPLES

    @property
    def is_suspicious(self) -> bool:
        """Whether more samples could make a finding of what the latest have shown."""
        seen = self._seen
        return (
            self.wants_magnitudes
            or any(name in seen.shrinking or streak.first > 1 for name, streak in self._tiny.items())
            or any(name in seen.activations or step > 1 for name, step in self._silent_since.items())
        )

    def record_step(self, step: int, loss: float | None, norm: float | None) -> None:
        if loss is not None and math.isfinite(loss):
            self.loss, self._least_loss = loss, min(self._least_loss, loss)
            self.first_loss, self._largest_loss = self.first_loss or loss, max(self._largest_loss, loss)
        if norm and math.isfinite(norm) and (not self._norms or step > self._norms[-1].step):
            self._first_norm = self._first_norm or norm
            self._norms.append(_Point(step, norm, self._weights[1]))

    def record_weights(self, motions: Motions) -> None:
        norms = [(motion.first.norm, motion.latest.norm) for motion in motions.values()]
        norms = [pair for pair in norms if math.isfinite(pair[0])]
        first, latest = (math.hypot(*(pair[index] for pair in norms)) for index in (0, 1))
        if math.isfinite(latest):
            self._weights = first, latest

    def record_magnitudes(self, found: Magnitudes, is_first: bool) -> None:
        seen = self._seen
        seen.shrinking |= found.shrinking
        seen.activations |= found.activations
        if is_first:  # Later, weights that an update has blown up would pass for the cause.
            seen.growing = found.growing
        if self._flat_steps is not None and (found.flat_derivatives or self._flat_steps):
            self._flat_steps = self._flat_steps + 1 if found.flat_derivatives else None
            seen.flat_derivatives = found.flat_derivatives

    def record_sample(
        self,
        step: int,
        norms: Mapping[str, float],
        speeds: Mapping[str, float],
        silence: Mapping[str, Silence],
    ) -> bool:
        """`norms` are finite. True if something has lasted that a trace with sizes could place."""
        limit = max(TINY_SHARE * max(norms.values(), default=0.0), TINY_NORM)
        fastest = max(speeds.values(), default=0.0)
        self._speeds |= {name: max(speed, self._speeds.get(name, 0.0)) for name, speed in speeds.items()}
        for name, norm in norms.items():
            _extend(self._tiny, name, step, norm <= limit)
            speed = self._speeds.pop(name, None)
            if norm > limit or speed is not None:
                _extend(self._stuck, name, step, norm <= limit and (speed or 0.0) <= _STUCK_SPEED * fastest)
            if norm and name in silence:
                self._count_silence(name, step, silence[name])
        late = [name for name, streak in self._stuck.items() if streak.first > 2 and _lasts(streak)]
        unplaced = {name for name in late if name not in self._seen.shrinking and not self.has_converged}
        dead = (name for name in self._silent_since if name not in self._seen.activations)
        unplaced |= {n for n in dead if self._silent_since[n] > 1 and self._dead_share(n) >= _MOSTLY_DEAD}
        is_new, self._asked = not unplaced <= self._asked, self._asked | unplaced
        return is_new

    def has_new_suspects(self) -> bool:
        """Whether the latest sample is the first to show some gradient tiny, or its units silent."""
        silent = {
            name
            for name, counts in self._silent.items()
            if max((c > 0).mean() for c in counts) >= _MOSTLY_DEAD
        }
        suspects = {*self._tiny, *silent}
        is_new, self._suspects = not suspects <= self._suspects, self._suspects | suspects
        return is_new and not self.has_converged

    @property
    def has_converged(self) -> bool:
        return self._has_fallen_to(_CONVERGED)

    @property
    def is_loss_constant(self) -> bool:
        return self._least_loss == self._largest_loss

    def is_at_minimum(self, fault: Fault, last_norm: float, largest_norm: float, others_learn: bool) -> bool:
        """Whether a gradient has become zero because there is nothing left to learn."""
        if fault.zero_term:
            return fault.zero_term == "reached" or others_learn
        is_lowest = self.loss is not None and self.loss <= self._least_loss + 1e-3 * abs(self._least_loss)
        has_converged = self._has_fallen_to(_EXACT if others_learn else _CONVERGED)
        return has_converged or (is_lowest and last_norm <= _DECAYED * largest_norm)

    def explosion(self, ended_in_nan: bool) -> Explosion | None:
        points, (first_weights, weights) = self._norms, self._weights
        if not points:
            return None
        last, slope = points[-1], next(iter(self._seen.growing.values()), None)
        start = _start_of_growth([point.norm for point in points])
        has_grown = last.norm >= _NORM_GROWTH * max(points[start].norm, self._first_norm)
        loss_has_grown = abs(self.loss or 0.0) >= _LOSS_GROWTH * abs(self.first_loss or math.inf)
        # Weights that had grown in healthy training do not make an explosion of a spike.
        weights_have_grown = weights > max(_WEIGHT_GROWTH * first_weights, 2 * points[start].weights)
        # Between two samples the weights may have gone from small to NaN.
        is_steady = ended_in_nan and len(points) - start > 3
        if slope and (ended_in_nan or weights > _WEIGHT_GROWTH**2 * first_weights):
            return Explosion(points[0].step, "The updates that follow blow the weights up.", slope)
        if has_grown and loss_has_grown and (weights_have_grown or is_steady):
            story = (
                f"Its norm grew from {points[start].norm:.3g} in step {points[start].step} to "
                f"{last.norm:.3g} in step {last.step}, and the loss grew with it."
            )
            return Explosion(points[start + 1].step, story, None)
        if ended_in_nan and weights >= _HUGE_WEIGHTS * max(first_weights, 1.0):
            story = f"The norm of the weights grew from {first_weights:.3g} to {weights:.3g}."
            grown = (point.step for point in points if point.weights > _WEIGHT_GROWTH * first_weights)
            return Explosion(next(grown, last.step), story, None)
        return None

    def conclusions(
        self, motions: Motions, learning: Collection[str], left_out: Collection[str]
    ) -> Iterator[Conclusion]:
        """`left_out` are those whose weights stay put for another reason."""
        vanishing = {
            name: slope._replace(fault=slope.fault._replace(step=self._tiny[name].first))
            for name, slope in self._seen.shrinking.items()
            if name in learning and name not in left_out and self._has_vanished(name, slope, motions)
        }
        for fault, names, _ in grouped(vanishing):
            slope = min((vanishing[name] for name in names), key=lambda slope: slope.norm)
            aside = (
                ""
                if slope.cancels
                else f"It arrives with a norm of {slope.norm:.0e}, and the weights stay put."
            )
            yield Conclusion(fault._replace(aside=aside), names)
        yield from self._dead_units(learning)
        if self._flat_steps:
            for found in self._seen.flat_derivatives:
                yield found if self._flat_steps > 1 else found._replace(severity="note")

    def _has_vanished(self, name: str, slope: Slope, motions: Motions) -> bool:
        streak = (self._tiny if slope.cancels else self._stuck).get(name)
        if streak is None or not _lasts(streak) or (streak.first > 2 and self.has_converged):
            return False
        # A branch that starts behind a tiny factor opens as that factor learns.
        return not motions.have_moved(slope.factors)

    def _dead_units(self, learning: Collection[str]) -> Iterator[Conclusion]:
        layers: dict[tuple[object, bool], list[str]] = {}
        for name, (fault, _) in self._seen.activations.items():
            if name in learning and (share := self._dead_share(name)) > MOSTLY_SILENT:
                is_harmful = share >= _MOSTLY_DEAD and not (
                    self._has_fallen_to(_LEARNT) or self._takes_turns(name)
                )
                layers.setdefault((fault.identity, is_harmful), []).append(name)
        for (_, is_harmful), names in layers.items():
            worst = max(names, key=self._dead_share)
            fault, _ = self._seen.activations[worst]
            detail = (
                f"{self._dead_share(worst):.0%} of the units are in the flat part of {fault.op} for every "
                f"input, in each of the last {_DEAD_SAMPLES} or more sampled steps."
            )
            fault = fault._replace(detail=detail, step=self._silent_since[worst])
            yield Conclusion(fault, names, None if is_harmful else "note")

    def _count_silence(self, name: str, step: int, silence: Silence) -> None:
        axes = [axis for axis in silence if len(axis) >= LEAST_UNITS]
        if not any(axis.sum() > MOSTLY_SILENT * len(axis) for axis in axes):
            self._silent.pop(name, None)
            self._silent_since.pop(name, None)
            return
        counts = self._silent.get(name)
        if counts is None or list(map(len, counts)) != list(map(len, axes)):
            counts, self._silent_since[name] = [axis.astype("uint8") * 0 for axis in axes], step
        self._silent[name] = [
            (count.clip(0, _DEAD_SAMPLES) + 1) * axis for count, axis in zip(counts, axes, strict=True)
        ]

    def _dead_share(self, name: str) -> float:
        return max(
            (float((counts >= _DEAD_SAMPLES).mean()) for counts in self._silent.get(name, ())), default=0.0
        )

    def _takes_turns(self, name: str) -> bool:
        """Whether each sample wakes other units, as in a sparse code. More samples would find more alive."""
        counts = max(self._silent[name], key=lambda counts: (counts >= _DEAD_SAMPLES).mean())
        return bool((counts < _DEAD_SAMPLES).sum() > _TURNS * (counts == 0).sum())

    def _has_fallen_to(self, share: float) -> bool:
        return self.loss is not None and abs(self.loss) <= share * abs(self.first_loss or 0.0)


def _start_of_growth(norms: Sequence[float]) -> int:
    """The last index before the climb to the final norm. A dip on the way does not end the climb."""
    start = len(norms) - 1
    while start and (
        norms[start] * _NORM_GROWTH > norms[-1]
        or norms[start - 1] < norms[start] / 1.1
        or min(norms[max(start - _DIP_STEPS, 0) : start]) * _NORM_GROWTH < norms[start]
    ):
        start -= 1
    return start


def _extend(streaks: dict[str, _Streak], name: str, step: int, holds: bool) -> None:
    if holds:
        streak = streaks.setdefault(name, _Streak(step, step))
        streak.last, streak.samples = step, streak.samples + 1
    else:
        streaks.pop(name, None)


def _lasts(streak: _Streak) -> bool:
    return streak.samples >= _STUCK_SAMPLES and (streak.first <= 2 or streak.last - streak.first >= _LASTING)
