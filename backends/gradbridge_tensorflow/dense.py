"""TensorFlow's gradient forms as dense tensors. All of it works while tracing, and stays differentiable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradbridge import UsageError
from gradbridge.plugin import DenseRequest
from gradbridge_tensorflow import internals
from gradbridge_tensorflow.parameters import unwrapped

_NO_SHAPE = "this IndexedSlices has no dense_shape. Pass the parameter as like=, so that its shape is known"


def densify(gradient: Any, request: DenseRequest) -> Any:
    if isinstance(gradient, (tf.Tensor, tf.Variable)):
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        return _from_slices(gradient, request)
    if isinstance(gradient, tf.SparseTensor):
        return _from_sparse(gradient, request)
    if isinstance(gradient, tf.RaggedTensor):
        return _from_ragged(gradient, request)
    return type(gradient)([densify(part, request) if part is not None else None for part in gradient.values])


def zeros_like(value: Any) -> Any:
    value = unwrapped(value)
    if isinstance(value, tf.RaggedTensor):
        return tf.zeros(value.bounding_shape(), value.dtype)
    if isinstance(value, (tf.SparseTensor, tf.IndexedSlices)):
        return tf.zeros(value.dense_shape, value.dtype)
    if not isinstance(value, (tf.Tensor, tf.Variable)):
        return type(value)([zeros_like(part) for part in value.values])
    with tf.device(value.device):
        shape = value.shape if value.shape.is_fully_defined() else tf.shape(value)
        return tf.zeros(shape, value.dtype.base_dtype)


def to_numpy(dense: Any) -> Any:
    if isinstance(dense, tf.distribute.DistributedValues) and not isinstance(dense, tf.Variable):
        return np.stack([to_numpy(part) for part in dense.values])
    if tf.is_symbolic_tensor(dense):
        raise UsageError("to='numpy' needs values, but this gradient is symbolic. Convert outside the graph.")
    return np.asarray(dense.numpy())


def _static(shape: Any) -> list[int | None] | None:
    """As much of a shape tensor as is known before it runs."""
    if isinstance(shape, internals.EagerTensor):
        return list(internals.host_values(shape).tolist())
    known = internals.static_shape(tf.convert_to_tensor(shape))
    return None if known.rank is None else list(known.as_list())


def _reserve(request: DenseRequest, shape: Sequence[int | None] | None, dtype: Any) -> None:
    if shape is not None:
        request.reserve(shape, dtype.size)


def flat_slices(gradient: Any) -> tuple[Any, Any]:
    """The values and the indices of IndexedSlices, which may be nested."""
    values, indices = gradient.values, gradient.indices
    while isinstance(values, tf.IndexedSlices):  # The inner slices say which of the outer ones hold anything.
        values, indices = values.values, tf.gather(indices, values.indices)
    return tf.convert_to_tensor(values), tf.convert_to_tensor(indices)


def segment_sums(values: Any, segments: Any, count: Any) -> Any:
    return _summed_widely(
        lambda wide: tf.raw_ops.UnsortedSegmentSum(data=wide, segment_ids=segments, num_segments=count),
        values,
    )


def _summed_widely(add_up: Callable[[Any], Any], values: Any) -> Any:
    """`add_up(values)` in single precision at least. A running sum of ones stalls at 256 in bfloat16."""
    if values.dtype.is_floating and values.dtype.size < 4:
        return tf.cast(add_up(tf.cast(values, tf.float32)), values.dtype)
    return add_up(values)


def _from_slices(gradient: Any, request: DenseRequest) -> Any:
    values, indices = flat_slices(gradient)
    declared = tf.TensorShape(request.like.shape).as_list() if hasattr(request.like, "shape") else None
    if gradient.dense_shape is None and (not declared or declared[0] is None):
        raise request.error(_NO_SHAPE)
    shape = _static(gradient.dense_shape) if gradient.dense_shape is not None else None
    if declared and (shape is None or None in shape):
        shape = declared
    _reserve(request, shape, values.dtype)
    rows = shape[0] if shape and shape[0] is not None else gradient.dense_shape[0]
    # A segment sum would drop a negative index without a word.
    indices = _checked(indices, rows, request)
    return _on_device_of(values, lambda: segment_sums(values, indices, rows))


def _from_sparse(gradient: Any, request: DenseRequest) -> Any:
    shape = _static(gradient.dense_shape)
    _reserve(request, shape, gradient.dtype)
    indices = _checked(gradient.indices, gradient.dense_shape, request)
    if shape == []:
        return _summed_widely(tf.reduce_sum, gradient.values)
    if shape and 0 in shape:
        return tf.zeros(gradient.dense_shape, gradient.dtype)

    def add_up(values: Any) -> Any:
        return tf.scatter_nd(indices, values, gradient.dense_shape)

    return _on_device_of(gradient.values, lambda: _summed_widely(add_up, gradient.values))


def _from_ragged(gradient: Any, request: DenseRequest) -> Any:
    values = gradient.flat_values
    if isinstance(values, internals.EagerTensor) and tf.executing_eagerly():
        splits = [internals.host_values(each) for each in gradient.nested_row_splits]
        widths = [int(np.diff(each).max(initial=0)) for each in splits]
        _reserve(request, [len(splits[0]) - 1, *widths, *values.shape[1:].as_list()], gradient.dtype)
    elif gradient.shape.rank is not None:
        _reserve(request, gradient.shape.as_list(), gradient.dtype)
    return _on_device_of(values, gradient.to_tensor)


def _on_device_of(tensor: Any, work: Any) -> Any:
    if not tensor.device:
        return work()
    with tf.device(tensor.device):
        return work()


def _checked(indices: Any, limits: Any, request: DenseRequest) -> Any:
    """The indices, once they are known to be in range. In a graph that is checked when it runs."""
    if not tf.is_symbolic_tensor(indices) and not tf.is_symbolic_tensor(limits):
        values, bounds = internals.host_values(indices), np.asarray(limits)
        if values.size and (values.min() < 0 or (values >= bounds).any()):
            outside = (values < 0) | (values >= bounds)
            first = values[outside.any(axis=-1) if bounds.ndim else outside][0]
            raise request.error(f"the index {first.tolist()} is out of range for {bounds.tolist()}")
        return indices
    inside = tf.reduce_all((indices >= 0) & (indices < tf.cast(limits, indices.dtype)))
    with tf.control_dependencies([tf.Assert(inside, [str(request.error("an index is out of range"))])]):
        return tf.identity(indices)
