"""Telling a change that we caused from the noise of kernels that sum in any order, as many on a GPU do."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

Readings = Mapping[str, float]
"""The numbers of one run by name: its loss terms, or the norms of its gradients."""

ROUNDING = 1e-3
"""The share of a value that the order of its sums may account for."""
_MARGIN, _WIDE_MARGIN = 8, 1000
_PLAIN_RUNS, _ALTERED_RUNS = 8, 3
"""Noise of one bit often repeats a value. Over this many runs it passes for a change about once in 1,000."""


class Baseline:
    """The readings of unaltered runs. More are taken only while a change looks real and could be noise."""

    def __init__(self, first: Readings, rerun: Callable[[], Readings | None]) -> None:
        self._first, self._rerun = first, rerun
        self._plain = [first]

    @property
    def is_steady(self) -> bool:
        """Whether the unaltered runs so far differ by rounding at most."""
        columns = (_column(self._plain, name) for name in self._first)
        return len(self._plain) == 1 or all(_spread(column) <= _rounding(column) for column in columns)

    def is_exactly(self, readings: Readings) -> bool:
        """Whether neither these nor any unaltered run so far differ from the first."""
        return all(run == self._first for run in (readings, *self._plain))

    def is_faint(self, readings: Readings) -> bool:
        """Whether they differ from the first in their last bits at most. This takes no run."""
        columns = (_column([self._first, readings], name) for name in self._first)
        return all(_spread(each) <= 100 * _last_bit(each, (24,)) for each in columns)

    def changed(self, readings: Readings, again: Callable[[], Readings | None]) -> list[str]:
        """The names that stand out from the noise in an altered run, which `again` repeats."""
        names = [name for name, value in self._first.items() if readings.get(name) != value]
        altered = [readings]
        for count in range(1, _PLAIN_RUNS + 1):
            if not names:
                break
            if len(self._plain) <= count:
                self._plain.append(self._rerun() or {})
            if 1 < count <= _ALTERED_RUNS:
                altered.append(again() or {})
            pairs = {name: (_column(self._plain, name), _column(altered, name)) for name in names}
            names = [name for name in names if _stands_out(*pairs[name], _MARGIN)]
            if any(_stands_out(*pairs[name], _WIDE_MARGIN, beyond_rounding=True) for name in names):
                break
        return names


def _column(runs: Sequence[Readings], name: str) -> list[float]:
    return [run.get(name, math.nan) for run in runs]


def _spread(values: Sequence[float]) -> float:
    return max(values) - min(values) if all(map(math.isfinite, values)) else math.inf


def _stands_out(
    plain: Sequence[float], altered: Sequence[float], margin: float, beyond_rounding: bool = False
) -> bool:
    gap = min(_spread([plain[0], value]) for value in altered)
    return gap > max(margin * _spread(plain), _rounding([*plain, *altered]) if beyond_rounding else 0)


def _rounding(values: Sequence[float]) -> float:
    size = abs(values[0]) if math.isfinite(values[0]) else 0
    return max(ROUNDING * size, 4 * _last_bit(values, (8, 11)))


def _last_bit(values: Sequence[float], mantissas: Sequence[int]) -> float:
    """Of the first value, in the narrowest of these formats that holds them all, or else in float64."""
    bits = next((n for n in mantissas if all((math.frexp(v)[0] * 2**n).is_integer() for v in values)), 53)
    return math.ldexp(1, math.frexp(values[0])[1] - bits) if values[0] else 0
