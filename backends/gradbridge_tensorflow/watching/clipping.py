"""What the script's clipping does to gradients that hold a loss scale or repeated rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from gradbridge import coalesce, global_norm
from gradbridge.plugin import Gradient, Gradients, Handling, Location
from gradbridge_keras import loss_scale
from gradbridge_tensorflow import measuring

LIMITS = {"clip_by_global_norm": "clip_norm", "clip_by_norm": "clip_norm", "clip_by_value": "clip_value_max"}
"""TensorFlow's functions, each with the argument that holds its limit."""


class Clip(NamedTuple):
    function: str
    names: Sequence[str]
    limit: float
    location: Location | None
    has_own_norm: bool = False
    """The script has passed the norm to clip by."""

    def handlings(self, gradients: Mapping[str, Any], scale: float | None) -> Iterator[Handling]:
        """`gradients` are the eager ones that it is given."""
        if scale:
            yield Handling("clipped_scaled", self.names, self.location, abs(self.limit) / scale)
        given = {name: gradients[name] for name in self.names}
        if self.has_own_norm or not any(isinstance(g, tf.IndexedSlices) for g in given.values()):
            return
        true = dict(zip(given, filter(None, measuring.measure(list(given.values()))), strict=True))
        if unsummed := _unsummed_norms(given, true):
            if self.function == "clip_by_value":
                amount = _by_value(given[self.names[0]], abs(self.limit))
            else:
                norms = {name: gradient.norm for name, gradient in true.items()}
                right, used = (
                    max(self.limit, math.hypot(*each.values())) for each in (norms, norms | unsummed)
                )
                amount = right / used
            if amount != 1:
                yield Handling("clipped_repeats", list(unsummed), self.location, amount)


def _unsummed_norms(results: Mapping[str, Any], gradients: Gradients) -> dict[str, float]:
    """The norm of each gradient that repeats rows, before the repeats are summed."""
    names = [n for n, g in gradients.items() if isinstance(g, Gradient) and g.duplicate_indices]
    sparse = {n: results[n].values for n in names if isinstance(results.get(n), tf.IndexedSlices)}
    sizes = measuring.measure(list(sparse.values())) if sparse else ()
    return {name: size.norm for name, size in zip(sparse, sizes, strict=True) if size}


def of_optimizer(optimizer: Any, gradients: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any], float]]:
    """Keras 3 clips by norm with operations of its own. Here they are TensorFlow's equal function."""
    if hasattr(optimizer, "stateless_apply") and loss_scale(optimizer) is None:
        if optimizer.clipnorm:
            yield from (("clip_by_norm", [gradient], optimizer.clipnorm) for gradient in gradients)
        elif optimizer.global_clipnorm:
            yield "clip_by_global_norm", gradients, optimizer.global_clipnorm


def _by_value(slices: Any, limit: float) -> float:
    """The norm of the clipped values, once they are summed, over that of their clipped sums."""

    def clipped(gradient: Any) -> Any:
        return tf.clip_by_value(gradient, -limit, limit)

    used, right = (global_norm(clipped(each)) for each in (slices, coalesce(slices)))
    return float(used / right) if right else 1.0
