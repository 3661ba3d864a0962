"""What the hook `gradbridge_arithmetic` returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any


class Arithmetic(ABC):
    """The work behind `coalesce`, `global_norm`, `clip_by_global_norm` and `all_finite`, for some types.

    Each method gets a flat list of all those gradients of one call for which this object was returned.
    None may change its input or make a sparse gradient dense. Results keep form, dtype and device.
    """

    @abstractmethod
    def coalesced(self, gradients: Sequence[Any]) -> Sequence[Any]:
        """Each gradient with its repeated indices summed. A dense one is returned as it is."""

    @abstractmethod
    def norm(self, coalesced: Sequence[Any]) -> Any:
        """The L2 norm of all of them together, as a real scalar in single precision at least."""

    @abstractmethod
    def clipped(self, coalesced: Sequence[Any], norm: Any, limit: Any) -> Sequence[Any]:
        """Each gradient, times `limit / norm` if the norm is above the limit.

        Both may be Python numbers. A tensor or variable as the limit may have any dtype, and be 0 or Inf.
        """

    @abstractmethod
    def all_finite(self, gradients: Sequence[Any]) -> Any:
        """A boolean scalar: whether their dense equivalents hold neither NaN nor Inf."""

    def is_symbolic(self, gradient: Any) -> bool:
        """Whether it has no values yet. The NumPy arrays of the same call are then passed here too."""
        return False
