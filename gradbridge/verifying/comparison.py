"""Comparing what a rule claims with what its forward function does, for one group of inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradbridge.verifying.differences import SINGLE, ladder, slopes_along
from gradbridge.verifying.probe import Probe

TOLERANCE = 0.02
_MARGIN = 3
"""How many times its estimated error a difference may be off."""


class _Trial(NamedTuple):
    """The derivative of one weighted sum of the results, along one direction."""

    direction: int
    claimed: float
    measured: float
    size: float
    """What `measured` would be if its terms did not happen to cancel."""
    error: float
    finer: Any
    """What the plain quotients at smaller steps give."""

    def fits(self, factor: float = 1.0, tolerance: float = TOLERANCE) -> bool:
        room = abs(factor) * (tolerance * self.size + _MARGIN * self.error)
        return abs(self.claimed - factor * self.measured) <= room

    @property
    def is_sharp(self) -> bool:
        """Whether an error of 5% would show."""
        return 0 < _MARGIN * self.error <= TOLERANCE * abs(self.measured)


class Comparison:
    """A rule's gradient g for an upstream u must satisfy g . v = u . (the slope of the results along v).

    The upstream gradient is zero wherever the slope cannot be trusted, so a kink costs only its own results.
    """

    def __init__(
        self, probe: Probe, group: Sequence[int], gradients: Sequence[Any], quick: bool, upstream: float = 1.0
    ) -> None:
        """`gradients` are the rule's for some upstream gradient. `quick` is enough for most right rules."""
        self.probe, self.group = probe, group
        self._trials: list[_Trial] = []
        self._covered = 0.0
        self.sloped = 0
        """The most results that were seen to have a slope."""
        eps = max(probe.eps, probe.noise)
        # Steps below the function's own rounding would find it flat.
        steps = ladder(2, 3) if quick else ladder(0, 5 if probe.noise else 9 if eps >= SINGLE else 13)
        kinds = [(True, gradients), (False, None), (False, gradients), (True, None)]
        for number, (relative, along) in enumerate(kinds[:2] if quick else kinds):
            # An infinite derivative, as of a root at 0, is no disagreement.
            direction = {
                index: change * np.isfinite(gradients[index])
                for index, change in probe.direction(group, relative, along).items()
            }
            slopes = slopes_along(probe.line(direction), probe.base, steps, eps)
            self.sloped = max(self.sloped, int((slopes.trusted & ~slopes.flat).sum()))
            self._covered = max(self._covered, slopes.trusted.sum() / np.isfinite(probe.base).sum())
            first, second, third = (
                upstream * probe.draw(probe.base.shape) * slopes.trusted for _ in range(3)
            )
            for weights in (np.copysign(first, slopes.value), second, third) if slopes.trusted.any() else ():
                found = probe.pull_back(weights)
                terms = np.concatenate([(found[i].conj() * v).real.ravel() for i, v in direction.items()])
                terms = terms[np.isfinite(terms)].astype(np.float64)
                measured = weights @ slopes.value
                size = max(abs(measured), float(np.linalg.norm(weights * slopes.value)))
                error = (
                    abs(weights)
                    @ (slopes.error * ~slopes.flat)
                    * abs(measured)
                    / (abs(weights) @ abs(slopes.value) or 1)
                )
                error += np.linalg.norm(weights * slopes.error) + 4 * eps * np.linalg.norm(terms)
                self._trials.append(
                    _Trial(number, terms.sum(), measured, size, error, slopes.finer @ weights)
                )

    @property
    def agrees(self) -> bool:
        trials = self._trials
        is_idle = not self.sloped and not any(trial.claimed for trial in trials)
        is_tested = is_idle or any(trial.is_sharp for trial in trials)
        return self._covered >= 0.5 and is_tested and all(trial.fits() for trial in trials)

    @property
    def disagrees(self) -> bool:
        """Along two directions at least, and at every smaller step too, which a fine ripple would need."""
        off = [trial for trial in self._trials if not trial.fits()]
        rows = min((len(trial.finer) for trial in off), default=0)
        is_met = any(
            all(abs(t.claimed - t.finer[-1 - row]) <= TOLERANCE / 2 * abs(t.claimed) for t in off)
            for row in range(rows)
        )
        return len({trial.direction for trial in off}) >= 2 and not is_met

    @property
    def factor(self) -> float | None:
        """The one number by which the rule's gradient is too large, if there is one."""
        sloped = [trial for trial in self._trials if trial.measured]
        if not sloped:
            return None
        best = min(sloped, key=lambda trial: trial.error / abs(trial.measured))
        factor = float(best.claimed / best.measured)
        return factor if all(trial.fits(factor, TOLERANCE / 2) for trial in self._trials) else None

    @property
    def gap(self) -> float:
        """The typical difference, as a share of the larger side."""
        shares = [
            abs(t.claimed - t.measured) / max(t.size, abs(t.claimed)) for t in self._trials if not t.fits()
        ]
        return float(np.median(shares))
