"""Clipping that is written by hand, by a norm that is taken before repeated rows are summed.

No hook sees such code, but its effect shows. Clipping makes one norm the same in every update:

    step   factor   factor * stored norm   factor * true norm
    1      0.20     1.0                    2.4
    2      0.25     1.0                    2.1
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_SAME, _DIFFERENT = 2e-5, 1e-3


class _Scaling(NamedTuple):
    factor: float
    stored: float
    true: float
    """Both norms are after the scaling."""


class HandClipping:
    def __init__(self) -> None:
        self.found: dict[str, float] = {}
        """By name, the norm of the clipped gradient over the one that it should have."""
        self._step = 0
        self._true: Mapping[str, float] = {}
        self._stored: Mapping[str, float] = {}
        self._earlier: dict[tuple[str, bool], _Scaling] = {}

    def gradients(self, step: int, true: Mapping[str, float], stored: Mapping[str, float]) -> None:
        self._step, self._true, self._stored = step, true, stored

    def update(self, step: int, handed: Mapping[str, float]) -> None:
        for key, now in self._scalings(handed) if step == self._step else ():
            then, self._earlier[key] = self._earlier.get(key, now), now
            stored, factor, true = (
                abs(a / b - 1)
                for a, b in ((now.stored, then.stored), (now.factor, then.factor), (now.true, then.true))
            )
            if stored < _SAME and min(factor, true) > _DIFFERENT:
                self.found[key[0]] = now.true / min(now.stored, now.true / now.factor)

    def _scalings(self, handed: Mapping[str, float]) -> Iterator[tuple[tuple[str, bool], _Scaling]]:
        """For each gradient with repeats, as if it was clipped alone and as if all were clipped together."""
        true = {name: self._true[name] for name in handed if name in self._true}
        stored = {name: self._stored.get(name, norm) for name, norm in true.items()}
        for name in self._stored.keys() & true.keys():
            factor = handed[name] / true[name] if true[name] else 0.0
            if 0 < factor < 1 - _DIFFERENT and stored[name]:
                yield (name, False), _Scaling(factor, factor * stored[name], handed[name])
                whole = (factor * math.hypot(*norms.values()) for norms in (stored, true))
                yield (name, True), _Scaling(factor, *whole)
