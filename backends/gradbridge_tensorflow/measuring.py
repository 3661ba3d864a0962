"""Gradient statistics, computed where the gradients live and without densifying a sparse one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradbridge.plugin import Form, Gradient, Health, exact_norm
from gradbridge_tensorflow import internals

# Below this, the squares of float32 values have lost digits or vanished.
_TRUSTED_FROM = 1e-15
_GROUP = 256
SLICE = 2**20
"""How many values are converted or copied at a time, so that no large tensor exists twice."""


def form_of(gradient: Any) -> Form:
    if isinstance(gradient, tf.RaggedTensor):
        return "ragged"
    return "sparse" if isinstance(gradient, (tf.IndexedSlices, tf.SparseTensor)) else "dense"


def measure(gradients: Sequence[Any]) -> list[Gradient | None]:
    """Summarise eager gradients, with one transfer to the host unless a norm looks like 0, NaN or Inf."""
    with internals.stop_recording():
        values = {index: _distinct_values(g) for index, g in enumerate(gradients) if g is not None}
        halves = [_half_square(tensor) for tensor in values.values()]
        if len({half.dtype for half in halves}) > 1:
            halves = [tf.cast(half, tf.float64) for half in halves]
        squares = internals.host_values(_packed(halves)).tolist() if halves else []
    found: list[Gradient | None] = [None] * len(gradients)
    for (index, tensor), half in zip(values.items(), squares, strict=True):
        norm, gradient = math.sqrt(2 * half), gradients[index]
        if not _TRUSTED_FROM < norm < math.inf:
            flat = internals.host_values(tensor).reshape(-1)
            norm = exact_norm([exact_norm(flat[i : i + SLICE]) for i in range(0, flat.size, SLICE)])
        form = form_of(gradient)
        found[index] = Gradient(norm, form, form == "sparse" and len(tensor) < len(gradient.values))
    return found


def _half_square(tensor: Any) -> Any:
    if tensor.dtype in (tf.float32, tf.float64) or internals.size(tensor) <= SLICE:
        return tf.raw_ops.L2Loss(t=_real(tensor))
    flat = tf.reshape(tensor, [-1])
    return sum(_half_square(flat[i : i + SLICE]) for i in range(0, len(flat), SLICE))


def _packed(scalars: Sequence[Any]) -> Any:
    """In groups, since TensorFlow is slow to build a kernel with many inputs."""
    groups = [tf.raw_ops.Pack(values=scalars[i : i + _GROUP]) for i in range(0, len(scalars), _GROUP)]
    return tf.concat(groups, 0) if len(groups) > 1 else groups[0]


def summary(gradient: Any) -> Any:
    """In a graph, a tensor that holds the norm and whether indices repeat."""
    values = _distinct_values(gradient)
    norm = tf.norm(tf.reshape(tf.cast(_real(values), tf.float64), [-1]))
    repeats = form_of(gradient) == "sparse" and tf.shape(values)[0] < tf.shape(gradient.values)[0]
    return tf.stack([norm, tf.cast(repeats, tf.float64)])


def from_summary(gradient: Any, summarised: Any) -> Gradient:
    return Gradient(float(summarised[0]), form_of(gradient), bool(summarised[1]))


def across_replicas(results: Sequence[Mapping[str, Any]]) -> list[dict[str, Gradient | None]]:
    """For each replica, wherever it has a gradient, the summary of the sum that the optimizer gets."""
    names = list(dict.fromkeys(name for each in results for name in each))
    totals = dict(
        zip(names, measure([_total([each.get(n) for each in results]) for n in names]), strict=True)
    )
    found = [{name: None if g is None else totals[name] for name, g in each.items()} for each in results]
    # A NaN is told only of the replicas on which it arose, since only there can its place be found.
    spoiled = [name for name, total in totals.items() if total and not math.isfinite(total.norm)]
    for own, each in zip(found, results, strict=True) if len(results) > 1 else ():
        own |= {name: measure([each[name]])[0] for name in spoiled if name in each}
    return found


def _total(gradients: Sequence[Any]) -> Any:
    """The sum of one parameter's gradients from several replicas. It is sparse if all of them are."""
    present = [gradient for gradient in gradients if gradient is not None]
    if len(present) <= 1:
        return next(iter(present), None)
    if all(isinstance(gradient, tf.IndexedSlices) for gradient in present):
        values = tf.concat([gradient.values for gradient in present], 0)
        indices = tf.concat([tf.cast(gradient.indices, tf.int64) for gradient in present], 0)
        return tf.IndexedSlices(values, indices, present[0].dense_shape)
    return tf.add_n([tf.convert_to_tensor(gradient) for gradient in present])


def stored_values(gradient: Any) -> Any:
    while isinstance(gradient, (tf.IndexedSlices, tf.SparseTensor, tf.RaggedTensor)):
        gradient = gradient.values
    return gradient


def health_of(value: Any) -> Health | None:
    """What an eager tensor or gradient holds, or None if it holds no numbers."""
    value = stored_values(value)
    if not isinstance(value, internals.EagerTensor) or not (
        value.dtype.is_floating or value.dtype.is_complex
    ):
        return None
    with np.errstate(all="ignore"):
        array = internals.host_values(value)
        if value.dtype in (tf.float32, tf.float64) or not array.size:
            return Health.of(array)
        flat, wide = array.reshape(-1), np.float32 if value.dtype.is_floating else array.dtype
        return Health.joint(Health.of(flat[i : i + SLICE].astype(wide)) for i in range(0, flat.size, SLICE))


def joint_health(healths: Iterable[Health | None]) -> Health | None:
    """As `Health.joint`, leaving out what holds no numbers."""
    known = [health for health in healths if health is not None]
    return Health.joint(known) if known else None


def _distinct_values(gradient: Any) -> Any:
    """The stored values, with those of a repeated index summed."""
    if isinstance(gradient, tf.RaggedTensor):
        return gradient.flat_values
    if isinstance(gradient, tf.IndexedSlices):
        distinct, positions = tf.unique(gradient.indices)
        return tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(distinct))
    return gradient.values if isinstance(gradient, tf.SparseTensor) else gradient


def _real(tensor: Any) -> Any:
    if tensor.dtype in (tf.float32, tf.float64):
        return tensor
    return tf.abs(tensor) if tensor.dtype.is_complex else tf.cast(tensor, tf.float32)
