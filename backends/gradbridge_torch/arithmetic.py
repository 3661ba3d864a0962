"""Norms and clipping of dense, sparse, nested and distributed tensors. Nothing waits for an accelerator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradbridge.plugin import Arithmetic, is_trusted_norm
from gradbridge_torch import internals
from gradbridge_torch.measuring import is_dtensor, stored_values, summed_repeats
from gradbridge_torch.parameters import tensor_of

_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)


class TorchArithmetic(Arithmetic):
    def coalesced(self, gradients: Sequence[Any]) -> list[Any]:
        return [g if _is_plain(g) else _coalesced(g) for g in gradients]

    def norm(self, coalesced: Sequence[Any]) -> Any:
        whole, sharded = _parted(coalesced)
        norms = [_norm(whole)] if whole else []
        for part in sharded:
            local = _norm(part.values)
            norms.append(part.summed(local.double().square()).sqrt().to(local.dtype))
        return norms[0] if len(norms) == 1 else _norm(norms)

    def clipped(self, coalesced: Sequence[Any], norm: Any, limit: Any) -> list[Any]:
        norm = norm if torch.is_tensor(norm) else torch.tensor(norm, dtype=torch.float64)
        limit = limit if isinstance(limit, float) else tensor_of(limit).reshape(()).to(norm.dtype)
        is_above = norm > limit
        factor = torch.where(is_above, torch.div(limit, torch.where(is_above, norm, 1)), 1)
        if all(_is_plain(g) and g.dtype == factor.dtype and g.device == factor.device for g in coalesced):
            return internals.products(list(coalesced), factor)
        return [_scaled(tensor_of(gradient), factor) for gradient in coalesced]

    def all_finite(self, gradients: Sequence[Any]) -> Any:
        with torch.no_grad():
            if _passes_quickly(gradients):
                return torch.tensor(True)
            whole, sharded = _parted(self.coalesced(gradients))
            flags = [_all_finite(whole)] if whole else []
            flags += [part.summed((~_all_finite(part.values)).float()) == 0 for part in sharded]
            return _stacked(flags).all()


ARITHMETIC = TorchArithmetic()


class _Shards:
    """This rank's parts of DTensors that are laid out alike."""

    def __init__(self, mesh: Any, is_split: Sequence[bool]) -> None:
        self.mesh, self.is_split = mesh, is_split
        self.values: list[Any] = []

    def summed(self, scalar: Any) -> Any:
        """Over the ranks that hold different parts, so that a replica counts once."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        placements = [Partial() if is_split else Replicate() for is_split in self.is_split]
        return DTensor.from_local(scalar, self.mesh, placements).full_tensor()


def _is_plain(gradient: Any) -> bool:
    return type(gradient) is torch.Tensor and gradient.layout is torch.strided and not gradient.is_nested


def _coalesced(gradient: Any) -> Any:
    if is_dtensor(gradient) and any(placement.is_partial() for placement in gradient.placements):
        from torch.distributed.tensor import Replicate

        return gradient.redistribute(
            placements=[Replicate() if each.is_partial() else each for each in gradient.placements]
        )
    return summed_repeats(gradient) if getattr(gradient, "is_sparse", False) else gradient


def _parted(coalesced: Sequence[Any]) -> tuple[list[Any], list[_Shards]]:
    """The stored values of ordinary tensors, and those of DTensors."""
    whole: list[Any] = []
    sharded: dict[object, _Shards] = {}
    for gradient in coalesced:
        if _is_plain(gradient):
            whole.append(gradient)
        elif is_dtensor(tensor := tensor_of(gradient)):
            layout = tensor.device_mesh, tuple(not each.is_replicate() for each in tensor.placements)
            sharded.setdefault(layout, _Shards(*layout)).values.append(tensor.to_local())
        else:
            whole.append(stored_values(tensor)[0])
    return whole, list(sharded.values())


def _stacked(scalars: Sequence[Any]) -> Any:
    device = scalars[0].device
    return torch.stack([scalar if scalar.device == device else scalar.to(device) for scalar in scalars])


def _widened(values: Any) -> Any:
    return (
        values
        if values.dtype in _WIDE
        else values.to(torch.complex64 if values.is_complex() else torch.float32)
    )


def _quick_norm(values: Sequence[Any]) -> Any:
    wide = [each for each in values if each.dtype in _WIDE]
    norms = internals.norms(wide, 2) if wide else []
    if len(wide) < len(values):  # One at a time, since widening copies.
        norms += [torch.linalg.vector_norm(_widened(each)) for each in values if each.dtype not in _WIDE]
    return torch.linalg.vector_norm(_stacked(norms))


def _can_read(tensor: Any) -> bool:
    """Whether Python may branch on its value at no cost."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not internals.in_transform()


def _norm(values: Sequence[Any]) -> Any:
    norm = _quick_norm(values)
    if not _can_read(norm) or is_trusted_norm(norm.item()):
        return norm
    # The squares may have overflowed or vanished.
    filled = [each for each in values if each.numel()]
    largest = _stacked([norm.new_zeros(()), *(_widened(each.detach()).abs().max() for each in filled)]).max()
    if not 0 < largest < torch.inf:
        return norm
    parts = [torch.linalg.vector_norm(each.to(_wider(each, largest)) / largest) for each in filled]
    return largest * torch.linalg.vector_norm(_stacked(parts))


def _wider(values: Any, scalar: Any) -> Any:
    return torch.promote_types(_widened(values.new_empty(0)).dtype, scalar.dtype)


def _passes_quickly(gradients: Sequence[Any]) -> bool:
    """A finite norm of the stored values takes one pass, and rules out that summed repeats overflow."""
    values = []
    for gradient in gradients:
        is_coo = type(gradient) is torch.Tensor and gradient.is_sparse and gradient.dtype in _WIDE
        if not is_coo and not _is_plain(gradient):
            return False
        values.append(internals.stored_entries(gradient)[1] if is_coo else gradient)
    return _can_read(values[0]) and bool(_quick_norm(values).isfinite())


def _all_finite(values: Sequence[Any]) -> Any:
    return _stacked(
        [(each.float() if each.itemsize == 1 else each).isfinite().all() for each in values]
    ).all()


def _scaled(gradient: Any, factor: Any) -> Any:
    def scaled(values: Any) -> Any:
        return (_widened(values) * factor.to(values.device)).to(values.dtype)

    if is_dtensor(gradient):
        return type(gradient).from_local(
            scaled(gradient.to_local()),
            gradient.device_mesh,
            gradient.placements,
            shape=gradient.shape,
            stride=gradient.stride(),
        )
    return _with_values(gradient, scaled)


def _with_values(tensor: Any, change: Callable[[Any], Any]) -> Any:
    if tensor.is_sparse:
        indices, values = tensor.indices(), change(tensor.values())
        return torch.sparse_coo_tensor(
            indices, values, tensor.shape, is_coalesced=True, check_invariants=False
        )
    if tensor.layout in (torch.strided, torch.jagged):
        return change(tensor)
    if tensor.is_mkldnn:
        return change(tensor.to_dense()).to_mkldnn()
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    starts = tensor.crow_indices() if by_row else tensor.ccol_indices()
    indices = tensor.col_indices() if by_row else tensor.row_indices()
    return torch.sparse_compressed_tensor(
        starts, indices, change(tensor.values()), tensor.shape, layout=tensor.layout, check_invariants=False
    )
