"""Sparse, nested and distributed tensors as dense ones."""

from __future__ import annotations

import math
from typing import Any

import torch

from gradbridge import UsageError
from gradbridge.plugin import DenseRequest
from gradbridge_torch import internals
from gradbridge_torch.measuring import is_dtensor, summed_repeats


def to_dense(tensor: Any, request: DenseRequest) -> Any:
    if tensor.is_nested:
        shape = padded_shape(tensor)
        request.reserve(shape, tensor.element_size())
        return _padded(tensor, shape)
    if tensor.layout == torch.strided and not is_dtensor(tensor):
        return tensor
    request.reserve(tensor.shape, tensor.element_size())
    if is_dtensor(tensor):
        return tensor.full_tensor()
    if tensor.layout == torch.sparse_coo:
        indices, values = internals.stored_entries(tensor)
        _check_indices(indices, tensor.shape, request)
        if tensor.itemsize < 4 or tensor.dtype == torch.complex32:
            tensor = summed_repeats(tensor)
            indices, values = internals.stored_entries(tensor)
        if len(indices) == 1 and values.ndim > 1 and not tensor.requires_grad:  # An embedding's gradient.
            return values.new_zeros(tensor.shape).index_add_(0, indices[0], values)
    elif not tensor.is_mkldnn:
        _check_compressed(tensor, request)
    return tensor.to_dense()


def _check_indices(indices: Any, sizes: Any, request: DenseRequest) -> None:
    """PyTorch does not check them, and would write outside the result."""
    if not indices.numel():
        return
    for axis, (row, size) in enumerate(zip(indices, sizes, strict=False)):
        lowest, highest = map(int, torch.aminmax(row))
        if lowest < 0 or highest >= size:
            index = lowest if lowest < 0 else highest
            raise request.error(
                f"index {index} is out of range for a sparse axis of size {size} (axis {axis})"
            )


def _check_compressed(tensor: Any, request: DenseRequest) -> None:
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    starts = tensor.crow_indices() if by_row else tensor.ccol_indices()
    indices = tensor.col_indices() if by_row else tensor.row_indices()
    batch = starts.ndim - 1
    size = tensor.shape[batch + by_row]
    if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
        size //= tensor.values().shape[batch + 1 + by_row]
    _check_indices(indices.reshape(1, -1), [size], request)
    if (
        (starts[..., 0] != 0).any()
        or (starts[..., -1] != indices.shape[-1]).any()
        or (starts.diff() < 0).any()
    ):
        raise request.error("its compressed indices do not rise from 0 to the number of stored values")


def _lengths(jagged: Any) -> Any:
    return jagged.offsets().diff() if jagged.lengths() is None else jagged.lengths()


def _ragged_axis(jagged: Any) -> int:
    return next(axis for axis, size in enumerate(jagged.shape) if not isinstance(size, int))


def padded_shape(nested: Any) -> tuple[int, ...]:
    if nested.layout == torch.jagged:
        longest = int(_lengths(nested).max()) if nested.size(0) else 0
        return tuple(size if isinstance(size, int) else longest for size in nested.shape)
    return (nested.size(0), *map(max, zip(*internals.row_shapes(nested), strict=True)))


def _padded(nested: Any, shape: tuple[int, ...]) -> Any:
    if not math.prod(shape):
        return torch.zeros(shape, dtype=nested.dtype, device=nested.device)
    if nested.layout == torch.strided:
        return nested.to_padded_tensor(0.0)
    if nested.lengths() is None and nested.is_floating_point():
        return nested.to_padded_tensor(0.0, shape)
    # PyTorch has no kernel for rows with gaps between them, nor for complex values.
    axis = _ragged_axis(nested)
    mask = _jagged_mask(nested, shape[axis])
    positions = nested.offsets()[: shape[0], None] + torch.arange(shape[axis], device=nested.device)
    rows = nested.values().movedim(axis - 1, 0)[positions[mask]]
    return rows.new_zeros((*mask.shape, *rows.shape[1:])).index_put((mask,), rows).movedim(1, axis)


def _jagged_mask(jagged: Any, longest: int) -> Any:
    return torch.arange(longest, device=jagged.device) < _lengths(jagged)[:, None]


def mask_of(nested: Any) -> Any:
    shape = padded_shape(nested)
    mask = torch.zeros(shape, dtype=torch.bool, device=nested.device)
    for row, sizes in zip(mask, internals.row_shapes(nested), strict=True):
        row[tuple(map(slice, sizes))] = True
    return mask


def unpadded(dense: Any, like: Any) -> Any:
    dense, shape = torch.as_tensor(dense, device=like.device), padded_shape(like)
    if tuple(dense.shape) != shape:
        raise UsageError(f"The dense value has shape {tuple(dense.shape)}, but like pads to {shape}.")
    if like.layout == torch.strided:
        rows = [
            row[tuple(map(slice, sizes))]
            for row, sizes in zip(dense, internals.row_shapes(like), strict=True)
        ]
        return torch.nested.as_nested_tensor(rows)
    axis = _ragged_axis(like)
    values = dense.movedim(axis, 1)[_jagged_mask(like, shape[axis])].movedim(0, axis - 1)
    # Sharing the offsets lets the result be added to `like`, or become its gradient.
    offsets = (
        like.offsets()
        if like.lengths() is None
        else torch.nn.functional.pad(like.lengths().cumsum(0), (1, 0))
    )
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=axis)


def zeros_like(tensor: Any) -> Any:
    shape = padded_shape(tensor) if tensor.is_nested else tuple(tensor.shape)
    return torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)


def to_numpy(dense: Any) -> Any:
    """NumPy has no narrow floats but float16. The next wider type holds each of their values exactly."""
    if dense.dtype == torch.complex32:
        dense = dense.to(torch.complex64)
    elif dense.is_floating_point() and dense.dtype not in (torch.float16, torch.float32, torch.float64):
        dense = dense.float()
    return dense.numpy(force=True)
