"""Dense forms of JAX's gradients: sparse matrices, float0, and pytree containers that hold them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradbridge.plugin import DenseRequest
from gradbridge_jax import recognition
from gradbridge_jax.jaxprs.trees import flatten, name_of


def densify(gradient: Any, request: DenseRequest) -> Any:
    if recognition.is_float0(gradient):
        dtype = jnp.float32 if request.like is None else jnp.result_type(request.like)
        request.reserve(gradient.shape, np.dtype(dtype).itemsize)
        return jnp.zeros(gradient.shape, dtype)
    if recognition.is_sparse(gradient):
        request.reserve(gradient.shape, gradient.dtype.itemsize)
        if recognition.is_float0(gradient.data):
            return jnp.zeros(gradient.shape, jnp.float32)
        dense = _to_dense(gradient)  # It runs while the indices are checked.
        _check_indices(gradient, request)
        return dense
    return _dense_members(gradient, request)


def zeros_like(value: Any) -> Any:
    """Zeros in the shape of a value. None for a model, whose gradient is missing as a whole."""
    if recognition.is_array(value):
        return jnp.zeros_like(value)
    if recognition.is_keras(value) and hasattr(value, "value"):
        return jnp.zeros_like(value.value)
    return jnp.zeros(value.shape, value.dtype) if hasattr(value, "dtype") else None


@jax.jit
def _to_dense(matrix: Any) -> Any:
    return widened_for_sums(matrix).todense().astype(matrix.dtype)


def widened_for_sums(matrix: Any) -> Any:
    """In single precision at least. A running sum of ones stalls at 256 in bfloat16."""
    is_narrow = matrix.dtype.itemsize < 4 and jnp.issubdtype(matrix.dtype, jnp.floating)
    return with_values(matrix, matrix.data.astype(jnp.float32)) if is_narrow else matrix


def with_values(matrix: Any, values: Any) -> Any:
    (_, *indices), structure = jax.tree.flatten(matrix)
    return structure.unflatten([values, *indices])


def _check_indices(matrix: Any, request: DenseRequest) -> None:
    """JAX drops what is out of range in silence. It pads that way too, but only with zeros."""
    indices: Any = getattr(matrix, "indices", None)
    if not hasattr(matrix, "n_batch") or not indices.size or isinstance(indices, jax.core.Tracer):
        return
    sizes = matrix.shape[matrix.n_batch : len(matrix.shape) - matrix.n_dense]
    indices = np.asarray(indices)
    if hasattr(matrix, "indptr"):
        indices, sizes = indices[..., None], sizes[1:]
    for axis, size in enumerate(sizes):
        along = indices[..., axis]
        if along.view(f"u{along.itemsize}").max() < size:  # As unsigned, a negative index is huge.
            continue
        outside = (along < 0) | (along >= size)
        if not isinstance(matrix.data, jax.core.Tracer):
            outside = outside & np.asarray(matrix.data != 0).any(tuple(range(-matrix.n_dense, 0)))
            if outside.any():
                index = np.broadcast_to(along, outside.shape)[outside][0]
                raise request.error(f"its index {index} is out of range for an axis of length {size}")


def _dense_members(tree: Any, request: DenseRequest) -> Any:
    flat = flatten(tree, _is_gradient_leaf)
    like = flatten(request.like, _is_gradient_leaf)
    likes = {name_of(path): leaf for path, leaf in zip(*like[:2], strict=True) if hasattr(leaf, "dtype")}
    members = []
    for path, leaf in zip(*flat[:2], strict=True):
        name = name_of(path)
        is_setting = leaf is not None and not hasattr(leaf, "dtype")  # Such as an activation function.
        members.append(leaf if is_setting else request.densify(leaf, name, likes.get(name)))
    return flat.structure.unflatten(members)


def _is_gradient_leaf(value: Any) -> bool:
    return value is None or recognition.is_sparse(value)
