"""Norms and clipping of TensorFlow's gradient forms. All of it works while tracing, and under XLA."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradbridge.plugin import Arithmetic, is_trusted_norm
from gradbridge_tensorflow.dense import flat_slices, segment_sums

_SMALLEST_TRUSTED_NORM = 1e-15
_WIDE = (tf.float32, tf.float64)


class TensorFlowArithmetic(Arithmetic):
    def coalesced(self, gradients: Sequence[Any]) -> list[Any]:
        return list(map(_coalesced, gradients))

    def norm(self, coalesced: Sequence[Any]) -> Any:
        return _on_each_replica(lambda *gradients: _norm(list(map(_values, gradients))), *coalesced)

    def clipped(self, coalesced: Sequence[Any], norm: Any, limit: Any) -> list[Any]:
        factor = _on_each_replica(_factor, norm, limit)
        return [_on_each_replica(_scaled, gradient, factor) for gradient in coalesced]

    def all_finite(self, gradients: Sequence[Any]) -> Any:
        return _on_each_replica(_all_finite, *gradients)

    def is_symbolic(self, gradient: Any) -> bool:
        return not tf.executing_eagerly()


ARITHMETIC = TensorFlowArithmetic()


def _is_per_replica(value: Any) -> bool:
    if isinstance(value, (tf.Tensor, tf.Variable)):
        return False
    return isinstance(value, tf.distribute.DistributedValues)


def _on_each_replica(work: Callable[..., Any], *values: Any) -> Any:
    """Values that are not yet reduced give one result for each replica."""
    first = next(filter(_is_per_replica, values), None)
    if first is None:
        return work(*values)
    columns = [value.values if _is_per_replica(value) else [value] * len(first.values) for value in values]
    return type(first)([work(*row) for row in zip(*columns, strict=True)])


def _coalesced(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values, indices = flat_slices(gradient)
        with tf.device(values.device):
            rows, positions = tf.unique(indices)
            summed = segment_sums(values, positions, tf.shape(rows)[0])
        return tf.IndexedSlices(summed, rows, gradient.dense_shape)
    if isinstance(gradient, tf.SparseTensor):
        ordered = tf.sparse.reorder(gradient)
        indices = ordered.indices
        differs = tf.reduce_any(indices[1:] != indices[:-1], axis=1)
        is_first = tf.concat([[True], differs], 0)[: tf.shape(indices)[0]]
        positions, kept = tf.cumsum(tf.cast(is_first, tf.int32)) - 1, tf.boolean_mask(indices, is_first)
        summed = segment_sums(ordered.values, positions, tf.shape(kept)[0])
        return tf.SparseTensor(kept, summed, gradient.dense_shape)
    return _on_each_replica(_coalesced, gradient) if _is_per_replica(gradient) else gradient


def _values(gradient: Any) -> Any:
    if isinstance(gradient, tf.Tensor):
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        return flat_slices(gradient)[0]
    if isinstance(gradient, tf.SparseTensor):
        return gradient.values
    if isinstance(gradient, tf.RaggedTensor):
        return gradient.flat_values
    return tf.zeros(0) if gradient is None else tf.convert_to_tensor(gradient)


def _real(values: Any) -> Any:
    """Real values with the same norm, in single precision at least."""
    if values.dtype in _WIDE:
        return values
    if values.dtype.is_complex:
        return tf.stack([tf.math.real(values), tf.math.imag(values)])
    return tf.cast(values, tf.float32)


def _common(scalars: Sequence[Any]) -> Any:
    if len({scalar.dtype for scalar in scalars}) > 1:
        scalars = [tf.cast(scalar, tf.float64) for scalar in scalars]
    return tf.stack(scalars)


def _half_of_squares(arrays: Sequence[Any]) -> Any:
    parts = [tf.nn.l2_loss(_real(each)) for each in arrays]
    return parts[0] if len(parts) == 1 else tf.reduce_sum(_common(parts))


def _quick_norm(arrays: Sequence[Any]) -> Any:
    return tf.sqrt(2 * _half_of_squares(arrays))


def _norm(arrays: Sequence[Any]) -> Any:
    def rescaled() -> Any:
        """The squares may have overflowed or vanished."""
        largest = tf.stop_gradient(tf.reduce_max(_common([tf.reduce_max(abs(_real(a))) for a in arrays])))
        # XLA multiplies by the reciprocal, which must not be subnormal.
        unit = tf.where(
            (largest > 0) & tf.math.is_finite(largest), tf.minimum(largest, largest.dtype.max / 8), 1
        )
        return unit * _quick_norm([tf.cast(_real(each), unit.dtype) / unit for each in arrays])

    quick = _quick_norm(arrays)
    if tf.executing_eagerly():
        return quick if is_trusted_norm(float(quick)) else rescaled()
    return tf.cond((quick < _SMALLEST_TRUSTED_NORM) | tf.math.is_inf(quick), rescaled, lambda: quick)


def _factor(norm: Any, limit: Any) -> Any:
    norm = tf.convert_to_tensor(norm, dtype_hint=tf.float64)
    if isinstance(limit, float):
        limit = tf.constant(min(limit, float(norm.dtype.max)), norm.dtype)
    else:
        limit = tf.reshape(tf.cast(tf.convert_to_tensor(limit), norm.dtype), ())
    is_above = tf.greater(norm, limit)
    return tf.where(is_above, tf.realdiv(limit, tf.where(is_above, norm, 1)), 1)


def _scaled(gradient: Any, factor: Any) -> Any:
    if gradient is None:
        return None
    values = _values(gradient)
    wide = values.dtype if values.dtype in _WIDE or values.dtype.is_complex else tf.float32
    with tf.device(values.device):
        if wide == values.dtype == factor.dtype:
            scaled = tf.multiply(values, factor)
        else:
            scaled = tf.cast(tf.cast(values, wide) * tf.cast(factor, wide), values.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(scaled, gradient.indices, gradient.dense_shape)
    if isinstance(gradient, tf.RaggedTensor):
        return gradient.with_flat_values(scaled)
    return gradient.with_values(scaled) if isinstance(gradient, tf.SparseTensor) else scaled


def _all_finite(*gradients: Any) -> Any:
    def exact() -> Any:
        arrays = (_real(_values(_coalesced(gradient))) for gradient in gradients)
        return tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in arrays])

    # A finite norm takes one pass. Only in float16 does it leave room for a sum of repeats to overflow.
    stored = [_values(_coalesced(g) if getattr(g, "dtype", None) == tf.float16 else g) for g in gradients]
    passes = tf.math.is_finite(_half_of_squares(stored))
    if tf.executing_eagerly():
        return passes if passes else exact()
    return tf.cond(passes, lambda: passes, exact)
