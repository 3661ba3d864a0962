"""Norms and clipping of symbolic gradients, dense and sparse, as expressions."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from gradbridge import UsageError
from gradbridge.plugin import Arithmetic
from gradbridge_theano.recognition import is_disconnected, is_null, is_sparse, library_of


class SymbolicArithmetic(Arithmetic):
    def __init__(self, library: str) -> None:
        self._library = library
        self._tensor = importlib.import_module(f"{library}.tensor")

    @functools.cached_property
    def _sparse(self) -> Any:
        return importlib.import_module(f"{self._library}.sparse")

    def coalesced(self, gradients: Sequence[Any]) -> list[Any]:
        # Neither library has an operation for this, but their addition sums repeats.
        return [g + self._sparse.sp_zeros_like(g) if _is_sparse(g) else g for g in gradients]

    def norm(self, coalesced: Sequence[Any]) -> Any:
        tensor, arrays = self._tensor, self._values(coalesced)
        is_double = any(each.dtype in ("float64", "complex128") for each in arrays)
        # Squares of single precision neither overflow nor vanish in double.
        squares = [tensor.sqr(tensor.cast(_magnitude(each), "float64")).sum() for each in arrays]
        root = tensor.sqrt(sum(squares, tensor.zeros((), "float64")))
        return root if is_double else tensor.cast(root, "float32")

    def clipped(self, coalesced: Sequence[Any], norm: Any, limit: Any) -> list[Any]:
        tensor, limit = self._tensor, self._tensor.as_tensor_variable(limit)
        is_above = tensor.gt(norm, limit)
        factor = tensor.switch(is_above, limit / tensor.switch(is_above, norm, 1), 1)
        return [self._scaled(gradient, factor) for gradient in coalesced]

    def all_finite(self, gradients: Sequence[Any]) -> Any:
        tensor, arrays = self._tensor, map(_magnitude, self._values(self.coalesced(gradients)))
        faults = [(tensor.isnan(each) | tensor.isinf(each)).any() for each in arrays]
        return tensor.eq(functools.reduce(tensor.or_, faults, tensor.zeros((), "bool")), 0)

    def is_symbolic(self, gradient: Any) -> bool:
        return True

    def _values(self, gradients: Sequence[Any]) -> list[Any]:
        return [
            self._sparse.csm_data(gradient)
            if _is_sparse(gradient)
            else self._tensor.as_tensor_variable(gradient)
            for gradient in gradients
            if _is_present(gradient)
        ]

    def _scaled(self, gradient: Any, factor: Any) -> Any:
        if not _is_present(gradient):
            return gradient
        (values,) = self._values([gradient])
        scaled = self._tensor.cast(values * factor, values.dtype)
        if not _is_sparse(gradient):
            return scaled
        return self._sparse.CSM(gradient.format)(scaled, *self._sparse.csm_properties(gradient)[1:])


of_library = functools.cache(SymbolicArithmetic)


def _is_sparse(gradient: Any) -> bool:
    return bool(library_of(gradient)) and is_sparse(gradient)


def _is_present(gradient: Any) -> bool:
    if library_of(gradient) and is_null(gradient):
        raise UsageError(f"One of the gradients is undefined: {gradient.type.why_null.strip()}")
    return not (library_of(gradient) and is_disconnected(gradient))


def _magnitude(values: Any) -> Any:
    return abs(values) if values.dtype.startswith("complex") else values
