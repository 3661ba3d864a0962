"""Telling a kernel that rounds its operands, as to TF32 or bfloat16, from a quantiser. Both make steps."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.verifying.probe import Probe

# Rounding moves a value by about 2e-4 of its size in TF32, and by 1.7e-3 in bfloat16. An 8-bit quantiser
# moves it by 2e-3 or more. The bounds leave room for several roundings in a row.
_SINGLE, _TF32, _BFLOAT16 = 1e-5, 8e-4, 5e-3
_LEAST = 2e-4
"""A measurement on a few values may come out too low."""
_DISTANCES = 0.008 * np.arange(-5, 6)
_DIRECTIONS = 3


def rounding_noise(probe: Probe) -> float:
    """The relative error that a function's own rounding amounts to, or 0 if its steps are anything else."""
    if _copies_an_input(probe):
        return 0.0
    inputs = [index for index, value in enumerate(probe.values) if value.size]
    noise = _roughness(probe, inputs, share=1)
    if not _SINGLE < noise < _BFLOAT16:
        return 0.0
    noise = max(noise, _LEAST)
    # The steps of a float shrink with the value. Those of a fixed grid stay when all inputs shrink.
    shrunk = copy.copy(probe)
    shrunk.values = [np.asarray(value / 16, value.dtype) for value in probe.values]
    if not _roughness(shrunk, inputs, share=1) < 4 * noise:
        return 0.0
    # A grid that follows the largest value shrinks too, but is coarse for the smallest.
    if noise < _TF32 or all(_roughness(probe, [index], share=1 / 8) < _BFLOAT16 for index in inputs):
        return noise
    return 0.0


def _copies_an_input(probe: Probe) -> bool:
    """A function that does nothing but round, and perhaps scale, is a quantiser however fine it is."""
    pairs = ((r, v) for r in probe.results for v in probe.values if r.shape == v.shape and v.size > 1)
    ratios = (result[value != 0] / value[value != 0] for result, value in pairs)
    return any(np.median(abs(ratio / np.median(ratio) - 1)) < _BFLOAT16 for ratio in ratios)


def _roughness(probe: Probe, inputs: Sequence[int], share: float) -> float:
    """The results' noise over their slope, while the smallest `share` of each input changes in size."""
    lines = []
    for _ in range(_DIRECTIONS):
        changes = probe.direction(inputs, relative=True).items()
        line = probe.line({i: change * _is_among_smallest(probe.values[i], share) for i, change in changes})
        lines.append([line(distance) for distance in _DISTANCES])
    results = np.array(lines)
    results = results[..., np.isfinite(results).all((0, 1))]
    # A fourth difference removes what is smooth, and multiplies the variance of noise by 70.
    noise = (np.diff(results, 4, axis=1) ** 2).mean() / 70
    noise = max(noise - ((2 * probe.eps * results) ** 2).mean(), 0)  # The dtype's own rounding is no news.
    # Fourth differences hardly see a step near either end, so the slope must not either.
    slope = (((results[:, -3] - results[:, 2]) / (_DISTANCES[-3] - _DISTANCES[2])) ** 2).mean()
    return float(np.sqrt(noise / slope))


def _is_among_smallest(value: Any, share: float) -> Any:
    sizes = abs(value[np.isfinite(value) & (value != 0)])
    return abs(value) <= (np.quantile(sizes, share) if sizes.size else 0)
