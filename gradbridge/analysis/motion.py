"""How the weights change between the samples of a run, told from their fingerprints."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gradbridge.evidence.weights import Weight

# A weight that starts at zero has no size to compare its change with.
_LEAST_SIZE = 0.01
_LONG_REST, _GROWN_SHARE = 20, 0.25
# A weight and a checkpoint of it correlate so much. With fewer values that may be chance.
_ALIKE, _ENOUGH_VALUES = 0.5, 16


@dataclass
class Motion:
    first: Weight
    latest: Weight
    step: int
    updates: int
    """How many the run had made at the latest look."""
    first_updates: int
    sound: Weight
    """The latest that was finite."""
    looks: int = 1
    updates_at_rest: int = 0
    """How many had been made since the first look, at the latest that found it as it was then."""
    first_moved_by: int = 0
    moved_by: int = 0
    """The step of the latest look that found it changed."""
    has_woken: bool = False
    """It first moved after many looks at rest."""

    @property
    def has_moved(self) -> bool:
        return self.moved_by > 0

    @property
    def has_learnt(self) -> bool:
        """It has moved in a way that weight decay does not explain."""
        return self.has_woken or _has_grown(self.first, self.latest)

    @property
    def is_moving(self) -> bool:
        return self.moved_by == self.step

    @property
    def is_still(self) -> bool:
        return self.looks > 1 and not self.has_moved

    @property
    def changed_share(self) -> float:
        """Of its values, since the first look."""
        changed = self.first.glimpse != self.latest.glimpse
        return float(changed.mean()) if changed.size else 1.0


@dataclass
class Changes:
    """Between two looks, by name."""

    sizes: dict[str, float]
    """For each update, over the weight's norm."""
    speeds: dict[str, float]
    """As `sizes`, but also defined for weights that are zero."""
    growing: dict[str, float]
    """The `speeds` of those that have moved in a way that weight decay does not explain."""
    spoiled: list[str]
    resumed: dict[str, bool]
    """For those that are finite again, whether they are like their last finite values, and not drawn anew."""
    is_swap: bool = False
    """Most of them are unlike those of the last look, as if another model had taken their names."""


class Motions(dict[str, Motion]):
    def record(self, step: int, updates: int, weights: Mapping[str, Weight]) -> Changes:
        import numpy as np

        changes = Changes({}, {}, {}, [], {})
        unlike = 0
        for name, weight in weights.items():
            motion = self.get(name)
            if motion is None or motion.latest.glimpse.shape != weight.glimpse.shape:
                self[name] = Motion(weight, weight, step, updates, updates, weight)
                continue
            before = motion.latest
            if math.isfinite(motion.first.norm) and not math.isfinite(weight.norm):
                changes.spoiled.append(name)
            if math.isfinite(weight.norm):
                if not math.isfinite(before.norm):
                    changes.resumed[name] = _are_alike(weight, motion.sound)
                motion.sound = weight
            moved = before.checksum != weight.checksum
            if (moved or updates > motion.updates) and weight.glimpse.size and math.isfinite(weight.norm):
                with np.errstate(all="ignore"):
                    change = float(np.linalg.norm(np.subtract(weight.glimpse, before.glimpse, dtype=float)))
                    size = float(np.linalg.norm(before.glimpse.astype(float)))
                unlike += change > size > 0 and not _are_alike(before, weight)
                change /= updates - motion.updates or max(step - motion.step, 1)
                changes.speeds[name] = change / max(size, _LEAST_SIZE * math.sqrt(weight.glimpse.size))
                if _has_grown(before, weight):
                    changes.growing[name] = changes.speeds[name]
                if size:
                    changes.sizes[name] = change / size
            motion.has_woken |= moved and not motion.has_moved and motion.looks > _LONG_REST
            motion.first_moved_by = motion.first_moved_by or step * moved
            if not motion.first_moved_by:
                motion.updates_at_rest = updates - motion.first_updates
            motion.latest, motion.step, motion.updates = weight, step, updates
            motion.looks, motion.moved_by = motion.looks + 1, step if moved else motion.moved_by
        changes.is_swap = 2 * unlike > sum(each.glimpse.size >= _ENOUGH_VALUES for each in weights.values())
        return changes

    @property
    def began_with_infinity(self) -> bool:
        return any(math.isinf(motion.first.norm) for motion in self.values())

    def have_moved(self, names: Iterable[str] | None = None) -> bool:
        """Whether any of these has, or any at all."""
        return any(self[name].has_moved for name in (self if names is None else names) if name in self)

    def are_unchanged(self, weights: Mapping[str, Weight]) -> bool:
        return bool(weights) and all(
            n in self and self[n].latest.checksum == w.checksum for n, w in weights.items()
        )


def _has_grown(earlier: Weight, later: Weight) -> bool:
    grown = abs(later.glimpse) > abs(earlier.glimpse)
    return bool(grown.sum() > _GROWN_SHARE * grown.size)


def _are_alike(one: Weight, other: Weight) -> bool:
    import numpy as np

    if one.glimpse.size < _ENOUGH_VALUES or one.checksum == other.checksum:
        return True
    with np.errstate(all="ignore"):
        return bool(np.corrcoef(one.glimpse, other.glimpse)[0, 1] > _ALIKE)
