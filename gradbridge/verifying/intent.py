"""Recognising the rules that differ from their forward function on purpose."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradbridge.debug import may_raise
from gradbridge.verifying.probe import Probe, is_close

STRAIGHT_THROUGH = "a straight-through estimator"
_HUGE = 1e6


def identity_purpose(probe: Probe, index: int) -> str | None:
    """If the forward function hands this input on unchanged, the rule is there only to alter its gradient.

    Gives "" if the rule leaves the gradient as it is, and None if the function is no identity.
    """
    value = probe.values[index]
    same = [at for at, result in enumerate(probe.results) if np.array_equal(result.ravel(), value.ravel())]
    far = np.asarray(10 * probe.draw(value.shape) - 3 * value, value.dtype)
    for at in same:
        # A ReLU of positive values, or a wide clamp, is the identity only nearby.
        with may_raise("calling a rule far from its inputs"):
            moved = [
                probe.forward([*probe.values[:index], x, *probe.values[index + 1 :]]) for x in (far, -far)
            ]
            if all(np.array_equal(y[at].ravel(), x.ravel()) for x, y in zip((far, -far), moved, strict=True)):
                return _alteration(probe, index, at)
    return None


def _alteration(probe: Probe, index: int, at: int) -> str:
    (small, from_small), (large, from_large) = (_sent(probe, index, at, size) for size in (1.0, _HUGE))
    if is_close(from_small, small, 1e-5) and is_close(from_large, large, 1e-5):
        return ""
    factor = float(np.vdot(large, from_large).real / np.vdot(large, large).real)
    if is_close(from_small, factor * small, 1e-4) and is_close(from_large, factor * large, 1e-4):
        if factor < 0:
            return "a gradient reversal"
        return f"an identity that scales the gradient by {factor:.3g}" if factor else "a stop-gradient"
    if 0 < factor < 0.1 and (from_large * large.conj()).real.min() >= 0:
        return "a clipping identity"
    return "an identity that alters the gradient"


def is_clamp_passed_through(probe: Probe, index: int) -> bool:
    """Whether the forward function clamps this input, and the rule lets gradient through the clamped part.

    A clamp at 0 alone is a ReLU, where that is a forgotten mask.
    """
    value = probe.values[index].ravel()
    for at, result in enumerate(probe.results):
        if result.size == value.size:
            kept = result.ravel() == value
            bounds = np.unique(result.ravel()[~kept])
            if len(bounds) <= 2 and bounds.any():
                upstream, gradient = _sent(probe, index, at, 1.0)
                return bool(((gradient == upstream) | (~kept & (gradient == 0))).all())
    return False


def opposes_steps(probe: Probe, index: int) -> bool:
    """Whether a staircase rises with each value of this input, while the rule says that it falls."""
    value = probe.values[index]
    if [result.shape for result in probe.results] != [value.shape] or np.iscomplexobj(value):
        return False
    line = probe.line({index: abs(probe.direction([index], relative=False)[index])})
    rise = line(2.0) - line(-2.0)
    upstream, gradient = _sent(probe, index, 0, 1.0)
    slope = gradient * upstream
    return bool(rise.any() and (rise >= 0).all() and slope.any() and (slope <= 0).all())


def _sent(probe: Probe, index: int, at: int, size: float) -> tuple[Any, Any]:
    """A random upstream gradient for one result, and what the rule makes of it for one input."""
    upstream = [np.zeros_like(result) for result in probe.results]
    upstream[at][...] = size * probe.draw(upstream[at].shape)
    return upstream[at].ravel(), probe.backward(upstream)[index].ravel()
