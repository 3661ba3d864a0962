"""The PyTorch backend. Loading it does not import PyTorch."""

from __future__ import annotations

from typing import Any

from gradbridge.plugin import Arithmetic, Backend, DenseRequest, hookimpl, is_instance
from gradbridge_keras.parameters import is_variable_on
from gradbridge_torch.backend import TorchBackend


@hookimpl
def gradbridge_backend() -> Backend:
    return TorchBackend()


@hookimpl
def gradbridge_arithmetic(gradient: Any) -> Arithmetic | None:
    if not (is_instance(gradient, "torch", "Tensor") or is_variable_on("torch", gradient)):
        return None
    from gradbridge_torch.arithmetic import ARITHMETIC

    return ARITHMETIC


@hookimpl
def gradbridge_densify(gradient: Any, request: DenseRequest) -> Any:
    if not is_instance(gradient, "torch", "Tensor"):
        return None
    from gradbridge_torch.dense import to_dense

    return to_dense(gradient, request)
