"""Norms and clipping of arrays, BCOO and BCSR. Each is one compiled call, and works under any transform."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradbridge.plugin import Arithmetic
from gradbridge_jax import recognition
from gradbridge_jax.dense import widened_for_sums, with_values

_SMALLEST_TRUSTED_NORM = 1e-15


class JaxArithmetic(Arithmetic):
    def coalesced(self, gradients: Sequence[Any]) -> list[Any]:
        return [_summed(gradient) if _may_repeat(gradient) else gradient for gradient in gradients]

    def norm(self, coalesced: Sequence[Any]) -> Any:
        return _norm(_unwrapped(coalesced))

    def clipped(self, coalesced: Sequence[Any], norm: Any, limit: Any) -> list[Any]:
        return list(_clipped(_unwrapped(coalesced), norm, *_unwrapped([limit])))

    def all_finite(self, gradients: Sequence[Any]) -> Any:
        return _all_finite(_unwrapped(gradients))

    def is_symbolic(self, gradient: Any) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(gradient))


ARITHMETIC = JaxArithmetic()


def _unwrapped(gradients: Sequence[Any]) -> list[Any]:
    return [gradient.value if recognition.is_keras(gradient) else gradient for gradient in gradients]


def _holds_numbers(gradient: Any) -> bool:
    """Unlike the keys of a random generator, and the float0 of an integer."""
    return bool(jax.dtypes.issubdtype(gradient.dtype, jnp.number))


def _may_repeat(gradient: Any) -> bool:
    if recognition.is_ordinary(gradient) or not recognition.is_sparse(gradient):
        return False
    return not gradient.unique_indices and _holds_numbers(gradient)


@jax.jit
def _summed(matrix: Any) -> Any:
    """A shape cannot depend on values, so the entries that become spare stay as padding."""
    summed = widened_for_sums(matrix).sum_duplicates(nse=matrix.nse, remove_zeros=False)
    return with_values(summed, summed.data.astype(matrix.dtype))


def _values(matrix: Any) -> Any:
    """A batch axis of length 1 stands for all, and an entry whose index is out of range for none."""
    if not recognition.is_sparse(matrix):
        return matrix
    matrix = matrix.to_bcoo() if hasattr(matrix, "indptr") else matrix
    batch, sizes = matrix.shape[: matrix.n_batch], matrix.shape[matrix.n_batch :][: matrix.n_sparse]
    inside = (matrix.indices < jnp.array(sizes, matrix.indices.dtype)).all(-1)
    values = jnp.where(inside.reshape(inside.shape + (1,) * matrix.n_dense), matrix.data, 0)
    return jnp.broadcast_to(values, batch + values.shape[matrix.n_batch :])


def _widened(values: Any) -> Any:
    return (
        values
        if values.dtype.itemsize >= 4 and jnp.issubdtype(values.dtype, jnp.inexact)
        else values.astype("float32")
    )


def _root_of_squares(gradients: Sequence[Any]) -> Any:
    return jnp.sqrt(sum(map(_squares, gradients), jnp.float32(0)))


def _squares(gradient: Any) -> Any:
    """Their sum. The rows of an embedding's gradient are summed first, so that padding costs no pass."""
    if recognition.is_sparse(gradient) and gradient.n_dense and not hasattr(gradient, "indptr"):
        data, dense = _widened(gradient.data), tuple(range(-gradient.n_dense, 0))
        rows = (data * data.conj()).real.sum(dense), gradient.indices
        return _values(type(gradient)(rows, shape=gradient.shape[: -gradient.n_dense])).sum()
    values = _widened(_values(gradient))
    return jnp.sum((values * values.conj()).real)


@jax.jit
def _norm(gradients: Sequence[Any]) -> Any:
    gradients = list(filter(_holds_numbers, gradients))

    def rescaled() -> Any:
        """The squares may have overflowed or vanished."""
        arrays = list(map(_values, gradients))  # Shared with the quick way, they would be written to memory.
        peaks = (jnp.abs(_widened(each)).max(initial=0) for each in arrays)
        largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, peaks, jnp.zeros_like(quick)))
        # XLA multiplies by the reciprocal, which must not be subnormal.
        unit = jnp.where(
            (largest > 0) & (largest < jnp.inf), jnp.minimum(largest, jnp.finfo(quick.dtype).max / 8), 1
        )
        return unit * _root_of_squares([_widened(each) / unit for each in arrays])

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        quick = _root_of_squares(gradients)
        return jax.lax.cond((quick < _SMALLEST_TRUSTED_NORM) | (quick == jnp.inf), rescaled, lambda: quick)


@jax.jit
def _clipped(gradients: Sequence[Any], norm: Any, limit: Any) -> list[Any]:
    def scaled(gradient: Any) -> Any:
        if not _holds_numbers(gradient):
            return gradient
        if not recognition.is_sparse(gradient):
            return (_widened(gradient) * factor).astype(gradient.dtype)
        return with_values(gradient, scaled(gradient.data))

    with jax.numpy_dtype_promotion("standard"):
        limit = _widened(jnp.asarray(limit)).reshape(())
        is_above = norm > limit  # Not for a NaN, which would spread to the padding.
        factor = jnp.where(is_above, limit, 1) / jnp.where(is_above, norm, 1)
        return list(map(scaled, gradients))


@jax.jit
def _all_finite(gradients: Sequence[Any]) -> Any:
    flags = [_is_finite(gradient) for gradient in gradients if _holds_numbers(gradient)]
    return jnp.array(flags, bool).all()


def _is_finite(gradient: Any) -> Any:
    if not _may_repeat(gradient):
        return jnp.isfinite(_values(gradient)).all()
    # Only large values can overflow when their repeats are summed, so the others are spared the sorting.
    limits = jnp.finfo if jnp.issubdtype(gradient.dtype, jnp.inexact) else jnp.iinfo
    largest = float(limits(gradient.dtype).max) / max(gradient.nse, 1)
    is_small = _root_of_squares([gradient.data]) < largest
    return jax.lax.cond(is_small, lambda: True, lambda: jnp.isfinite(_values(_summed(gradient))).all())
