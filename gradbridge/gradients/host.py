"""The arithmetic of gradients that belong to no framework: numbers, NumPy arrays and SciPy matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradbridge.contract.arithmetic import Arithmetic
from gradbridge.evidence.measurements import host_norm
from gradbridge.toolkit.recognition import is_instance

_MAY_REPEAT = ("coo", "csr", "csc", "bsr")
_ROWS_PER_VALUE = 4


class HostArithmetic(Arithmetic):
    def takes(self, gradient: Any) -> bool:
        return isinstance(gradient, (int, float, complex, np.ndarray, np.generic)) or _is_sparse(gradient)

    def coalesced(self, gradients: Sequence[Any]) -> list[Any]:
        return list(map(_coalesced, gradients))

    def norm(self, coalesced: Sequence[Any]) -> float:
        return joint_norm([host_norm(_values(gradient)) for gradient in coalesced])

    def clipped(self, coalesced: Sequence[Any], norm: Any, limit: Any) -> list[Any]:
        if not float(limit) < float(norm) < math.inf:
            return list(coalesced)
        return [_scaled(gradient, float(limit) / float(norm)) for gradient in coalesced]

    def all_finite(self, gradients: Sequence[Any]) -> bool:
        return all(map(_is_finite, gradients))


HOST = HostArithmetic()


def joint_norm(norms: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _is_sparse(value: Any) -> bool:
    return is_instance(value, "scipy.sparse", "spmatrix", "sparray")


def _coalesced(gradient: Any) -> Any:
    if getattr(gradient, "format", None) not in _MAY_REPEAT or gradient.has_canonical_format:
        return gradient
    # Sorting by way of CSR is three times as fast, but its cost follows the height of the table too.
    if (
        gradient.format == "coo"
        and gradient.ndim == 2
        and gradient.shape[0] <= _ROWS_PER_VALUE * gradient.nnz
    ):
        return gradient.tocsr().tocoo(copy=False)
    summed = gradient.copy()
    with np.errstate(over="ignore", invalid="ignore"):
        summed.sum_duplicates()
    return summed


def _is_finite(gradient: Any) -> bool:
    """Values with a finite sum of squares are too small for their repeats to add up to Inf."""
    stored = _values(gradient)
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(np.vdot(stored, stored)) or np.isfinite(_values(_coalesced(gradient))).all())


def _values(gradient: Any) -> Any:
    if not hasattr(gradient, "format"):
        return gradient
    return gradient.data if gradient.format in _MAY_REPEAT else gradient.tocoo().data


def _scaled(gradient: Any, factor: float) -> Any:
    if not hasattr(gradient, "dtype"):
        return gradient * factor
    # In half precision the factor itself could round to zero.
    wide = gradient.astype(np.float32) if gradient.dtype.itemsize < 4 else gradient
    scaled = (wide * factor).astype(gradient.dtype, copy=False)
    return np.asanyarray(scaled) if isinstance(gradient, np.ndarray) else scaled
