"""The PyTorch backend. Loading it does not import PyTorch."""

from __future__ import annotations

from typing import Any

from gradbridge.plugin import Backend, DenseRequest, hookimpl, is_instance
from gradbridge_torch.backend import TorchBackend


@hookimpl
def gradbridge_backend() -> Backend:
    return TorchBackend()


@hookimpl
def gradbridge_densify(gradient: Any, request: DenseRequest) -> Any:
    if not is_instance(gradient, "torch", "Tensor"):
        return None
    from gradbridge_torch.dense import to_dense

    return to_dense(gradient, request)
