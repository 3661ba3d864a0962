"""Central differences that say how far they can be trusted, for each value of a function's result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Line = Callable[[float], Any]
"""A function's results, as one vector, at a distance along some direction."""

SINGLE = float(np.finfo(np.float32).eps)
_RATIO = 3.7
"""Between steps. With a whole number, rounded results would agree by accident."""
_USABLE, _TIGHT = 0.1, 0.003
_HALVINGS = 16


class Slopes(NamedTuple):
    value: Any
    error: Any
    trusted: Any
    """False at a kink or a jump, outside the domain, and where rounding drowns the slope."""
    flat: Any
    """Where small steps change nothing at all."""
    finer: Any
    """The plain quotients, one row for each step from the typical best one down."""


def ladder(first: int, count: int) -> Any:
    """Falling step sizes, relative to the size of the inputs."""
    return 0.25 / _RATIO ** np.arange(first, first + count)


def slopes_along(line: Line, base: Any, steps: Any, eps: float) -> Slopes:
    """Each value takes the step at which its quotient agrees best with those of the neighbouring steps."""
    ahead, behind = (np.array([line(sign * step) for step in steps]) - base for sign in (1, -1))
    steps = steps[:, None]
    quotients, bends = (ahead - behind) / (2 * steps), (ahead + behind) / (2 * steps)
    coarse, middle, fine = quotients[:-2], quotients[1:-1], quotients[2:]
    # The slopes to the left and right of a smooth point meet as the step shrinks. At a kink they stay apart.
    kinks = abs(_RATIO * bends[1:-1] - bends[:-2]) / (_RATIO - 1)
    rounding = eps * (abs(base) / steps[1:-1] + abs(middle))
    errors = np.maximum(abs(coarse - middle) / 4, abs(middle - fine) / 2) + kinks + rounding
    for row in range(len(errors) - 1):  # Large steps pass smoothly over a ripple that small ones resolve.
        smaller, doubt = middle[row + 1 :], errors[row + 1 :]
        apart = np.where(smaller != 0, np.nan_to_num(abs(smaller - middle[row]) - 2 * doubt), 0)
        errors[row] = np.maximum(errors[row], apart.max(0))
    shares = np.nan_to_num(errors / abs(middle), nan=np.inf, posinf=np.inf)
    best, each = shares.argmin(0), np.arange(len(base))
    value, error, share = middle[best, each], errors[best, each], shares[best, each]

    usable = share < _USABLE
    trusted = usable & (share <= max(_TIGHT, 2 * np.median(share[usable]))) if usable.any() else usable
    still = np.cumprod(((ahead == 0) & (behind == 0))[::-1], axis=0).sum(0)
    flat = ~usable & (still >= 2)
    # A slope may hide below the rounding of the largest result, also where a float64 came from a float32.
    hidden = max(SINGLE, eps) * _greatest(base) / steps[-np.maximum(still, 1), 0]
    finer = quotients[1 + int(np.median(best[trusted])) :] if trusted.any() else quotients[:0]
    return Slopes(
        np.where(trusted, value, 0),
        np.where(trusted, error, np.where(flat, hidden, 0)),
        trusted | flat,
        flat,
        np.nan_to_num(finer),
    )


def has_jump(line: Line, noise: float) -> bool:
    """Whether the function is discontinuous nearby: its greatest change does not shrink with the interval.

    A step that a relative error of `noise` explains is no jump.
    """
    low, high = -2.1, 1.9
    left, right = line(low), line(high)
    changes = []
    for _ in range(_HALVINGS):
        centre = (low + high) / 2
        middle = line(centre)
        before, after = _greatest(middle - left), _greatest(right - middle)
        if before > after:
            high, right = centre, middle
        else:
            low, left = centre, middle
        changes.append(max(before, after))
    slope = 8 * changes[4]  # That interval is an eighth long.
    least = max(100 * SINGLE * _greatest(left), 30 * noise * max(_greatest(left), slope))
    # Over four halvings a smooth function's change falls to a sixteenth, and that at a pole grows.
    return bool(changes[-1] > least and 0.3 < changes[-1] / changes[-5] < 3)


def _greatest(values: Any) -> Any:
    return abs(values[np.isfinite(values)]).max(initial=0)
