"""What the script's clipping does to gradients that hold a loss scale or repeated rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from gradbridge.plugin import Handling, Location
from gradbridge_tensorflow import measuring

LIMITS = {"clip_by_global_norm": "clip_norm", "clip_by_norm": "clip_norm", "clip_by_value": "clip_value_max"}
"""TensorFlow's functions, each with the argument that holds its limit."""


class Clip(NamedTuple):
    function: str
    names: Sequence[str]
    limit: float
    location: Location | None

    def handlings(self, gradients: Mapping[str, Any], scale: float | None) -> Iterator[Handling]:
        """`gradients` are the eager ones that it is given."""
        if scale:
            yield Handling("clipped_scaled", self.names, self.location, abs(self.limit) / scale)
        given = [gradients[name] for name in self.names]
        if self.function == "clip_by_value" or not any(isinstance(g, tf.IndexedSlices) for g in given):
            return
        true = dict(zip(self.names, filter(None, measuring.measure(given)), strict=True))
        stored = filter(None, measuring.measure(list(map(measuring.stored_values, given))))
        right, used = (
            max(self.limit, math.hypot(*(g.norm for g in norms))) for norms in (true.values(), stored)
        )
        if right != used and (repeated := [name for name, g in true.items() if g.duplicate_indices]):
            yield Handling("clipped_repeats", repeated, self.location, right / used)
