"""Statistics of tensors, computed on their own device."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradbridge.plugin import Form, Gradient, Health, log_fallback
from gradbridge_torch import internals

# Below this, the squares of single-precision values lose digits or vanish.
_SMALLEST_TRUSTED_NORM = 1e-15
# Widening or rescaling makes a copy, which a large tensor gets a piece at a time.
_PIECE = 2**20
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def is_dtensor(value: Any) -> bool:
    if type(value) in _ORDINARY:
        return False
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and issubclass(type(value), kind)


def stored_values(tensor: Any) -> tuple[Any, Form, bool]:
    """A dense tensor with the same nonzero values, the form, and whether rows were repeated."""
    if tensor.is_nested:
        rows = tensor.contiguous().values() if tensor.layout == torch.jagged else _flat_rows(tensor)
        return rows, "ragged", False
    if tensor.layout == torch.strided:
        return tensor.to_local() if is_dtensor(tensor) else tensor, "dense", False
    if tensor.layout == torch.sparse_coo:
        summed = tensor.coalesce()
        return summed.values(), "sparse", internals.stored_count(summed) < internals.stored_count(tensor)
    return (tensor.to_dense(), "dense", False) if tensor.is_mkldnn else (tensor.values(), "sparse", False)


def _flat_rows(nested: Any) -> Any:
    return torch.cat([row.reshape(-1) for row in nested.unbind()])


def health_of(tensor: Any, expects_nan: bool = False) -> Health:
    """A NaN soon spreads to every value. Where one is expected, the first value often settles it."""
    try:
        if internals.in_transform():
            with internals.outside_transforms():
                return health_of(internals.unwrapped(tensor), expects_nan)
        values = tensor.detach() if tensor.requires_grad else tensor
        if type(values) is not torch.Tensor or values.is_nested or values.layout != torch.strided:
            values = stored_values(values)[0]
            if type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return Health.FINE  # A wrapper subclass may hold no values.
        if not values.numel():
            return Health.ZERO if tensor.is_sparse else Health.FINE
        if not values.untyped_storage().nbytes():  # FSDP2 frees the memory under a tensor.
            return Health.FINE
        if expects_nan and (first := values.as_strided((), ()).item()) != first:
            return Health.NAN
        # The range of a view costs a copy, which its sum does not.
        if not values.is_contiguous() and 0 < abs(values.sum().item()) < math.inf:
            return Health.FINE
        lowest, highest = torch.aminmax(values.abs() if values.is_complex() else values)
        return Health.of_range(lowest.item(), highest.item())
    except (RuntimeError, TypeError, ValueError):  # Meta and quantised tensors, and dtypes without kernels.
        log_fallback("a tensor that cannot be read is taken for no origin of a zero or a NaN")
        return Health.FINE


def summarise(gradients: Mapping[str, Any]) -> dict[str, Gradient | None]:
    """The norm and form of each gradient. Of a DTensor, those of this rank's part."""
    stored = {
        name: stored_values(value.detach() if value.requires_grad else value)
        for name, value in gradients.items()
        if value is not None
    }
    norms = exact_norms([values for values, _, _ in stored.values()])
    found: dict[str, Gradient | None] = dict.fromkeys(gradients)
    for (name, (_, form, repeats)), norm in zip(stored.items(), norms, strict=True):
        found[name] = Gradient(norm, form, repeats)
    return found


def exact_norms(tensors: Sequence[Any]) -> list[float]:
    """L2 norms that are 0, NaN or Inf only if the values are. Healthy ones take one transfer to the host."""
    norms = _norms(tensors, 2)
    suspects = [
        index
        for index, norm in enumerate(norms)
        if (norm < _SMALLEST_TRUSTED_NORM or norm == math.inf) and tensors[index].numel()
    ]
    peaks = _norms([tensors[index] for index in suspects], math.inf) if suspects else ()
    for index, largest in zip(suspects, peaks, strict=True):
        norms[index] = largest
        if 0 < largest < math.inf:
            scaled = (piece.div_(largest) for piece in _widened_pieces(tensors[index]))
            parts = torch.stack([torch.linalg.vector_norm(piece) for piece in scaled]).tolist()
            norms[index] = min(largest * math.hypot(*parts), sys.float_info.max)
    return norms


def _pieces(tensor: Any) -> list[Any]:
    """Views of a bounded size that make up a tensor."""
    if tensor.numel() <= _PIECE:
        return [tensor]
    axis = max(range(tensor.ndim), key=lambda axis: (tensor.size(axis) > 1, tensor.stride(axis)))
    rows = max(_PIECE * tensor.size(axis) // tensor.numel(), 1)
    return [piece for part in tensor.split(rows, axis) for piece in _pieces(part)]


def _widened_pieces(tensor: Any) -> Iterator[Any]:
    """Copies in single precision at least. They share one buffer, since many would fragment the heap."""
    narrow = torch.complex64 if tensor.is_complex() else torch.float32
    buffer = tensor.new_empty(
        min(tensor.numel(), _PIECE), dtype=tensor.dtype if tensor.dtype in _WIDE else narrow
    )
    for piece in _pieces(tensor):
        yield buffer[: piece.numel()].view(piece.shape).copy_(piece)


def _narrow_norm(tensor: Any, order: float) -> Any:
    parts = [torch.linalg.vector_norm(piece, order) for piece in _widened_pieces(tensor)]
    return parts[0] if len(parts) == 1 else torch.linalg.vector_norm(torch.stack(parts), order)


def _norms(tensors: Sequence[Any], order: float) -> list[float]:
    groups: dict[tuple[Any, Any], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    by_device: dict[Any, tuple[list[int], list[Any]]] = {}
    for (device, dtype), indices in groups.items():
        members = [tensors[index] for index in indices]
        positions, norms = by_device.setdefault(device, ([], []))
        positions += indices
        norms += (
            internals.norms(members, order) if dtype in _WIDE else [_narrow_norm(m, order) for m in members]
        )
    found = [0.0] * len(tensors)
    for positions, norms in by_device.values():
        for index, norm in zip(positions, torch.stack(norms).tolist(), strict=True):
            found[index] = norm
    return found
