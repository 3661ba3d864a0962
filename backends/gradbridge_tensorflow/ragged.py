"""Ragged batches: mapping over their rows with a working gradient, and padding them reversibly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gradbridge import UsageError
from gradbridge.plugin import describe_type


def map_rows(fn: Callable[[Any], Any], ragged: Any) -> Any:
    if not isinstance(ragged, tf.RaggedTensor):
        raise UsageError(
            f"map_rows needs a tf.RaggedTensor, but got a {describe_type(ragged)}. Use tf.map_fn."
        )
    if not callable(fn):
        raise UsageError(f"map_rows needs a function of one row first, but got a {describe_type(fn)}.")
    # Tracing one row of unknown length tells which sizes of the results vary, which tf.map_fn has to be told.
    traced = tf.function(lambda row: fn(row)).get_concrete_function(_row_spec(ragged))
    results = traced.structured_outputs
    specs = [_result_spec(result) for result in tf.nest.flatten(results)]

    def of_row(index: Any) -> list[Any]:
        found = tf.nest.flatten(traced(_row(ragged, index)))
        return [_fitted(result, spec) for result, spec in zip(found, specs, strict=True)]

    stacked = tf.map_fn(of_row, tf.range(ragged.nrows()), fn_output_signature=specs)
    return tf.nest.pack_sequence_as(results, stacked)


def mask_of(ragged: Any) -> Any:
    if not isinstance(ragged, tf.RaggedTensor):
        return None
    return ragged.with_flat_values(tf.ones(tf.shape(ragged.flat_values), tf.bool)).to_tensor(False)


def unpadded(dense: Any, like: Any) -> Any:
    if not isinstance(like, tf.RaggedTensor):
        return None
    dense, mask = tf.convert_to_tensor(dense), mask_of(like)
    if not dense.shape.is_compatible_with(mask.shape):
        raise UsageError(f"to_ragged got the shape {dense.shape}, but like is padded to {mask.shape}.")
    return like.with_flat_values(tf.reshape(tf.boolean_mask(dense, mask), tf.shape(like.flat_values)))


def _row_spec(ragged: Any) -> Any:
    shape = ragged.shape[1:]
    if ragged.ragged_rank == 1:
        return tf.TensorSpec(shape, ragged.dtype)
    return tf.RaggedTensorSpec(shape, ragged.dtype, ragged.ragged_rank - 1, ragged.row_splits.dtype)


def _row(ragged: Any, index: Any) -> Any:
    splits = ragged.row_splits
    return ragged.values[splits[index] : splits[index + 1]]


def _result_spec(result: Any) -> Any:
    if isinstance(result, tf.RaggedTensor):
        return tf.RaggedTensorSpec(result.shape, result.dtype, result.ragged_rank, result.row_splits.dtype)
    if not isinstance(result, tf.Tensor) or result.shape.rank is None:
        raise UsageError(
            f"The function given to map_rows must return tensors of known rank, but one is {result!r}. "
            "Use tf.ensure_shape if the rank was lost."
        )
    varying = [axis for axis, size in enumerate(result.shape.as_list()) if size is None]
    if not varying:
        return tf.TensorSpec(result.shape, result.dtype)
    return tf.RaggedTensorSpec(
        [None] * (varying[-1] + 1) + list(result.shape[varying[-1] + 1 :]), result.dtype, varying[-1]
    )


def _fitted(result: Any, spec: Any) -> Any:
    """A result such as [2, None] varies in an inner axis, so it has to be ragged itself."""
    if isinstance(result, tf.Tensor) and isinstance(spec, tf.RaggedTensorSpec) and spec.ragged_rank:
        return tf.RaggedTensor.from_tensor(result, ragged_rank=spec.ragged_rank)
    return result
