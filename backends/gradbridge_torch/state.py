"""Putting back what a forward pass changes.

Buffers and module attributes are saved ahead. Parameters and arguments are large and rarely written, so
each is copied only when the trace sees a write coming.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

import gradbridge_keras
from gradbridge_torch import internals
from gradbridge_torch.measuring import is_dtensor
from gradbridge_torch.tracing.values import storage_of

Undo = Callable[[], object]


class SavedState:
    def __init__(self, modules: Iterable[Any], tensors: Sequence[Any]) -> None:
        self._protected = list(tensors)
        self._gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
        self._undo: dict[tuple[str, int], Undo] = {}
        self._modules: dict[int, Any] = {}
        self._tables: list[dict[str, Any]] = []
        self._contents: list[dict[str, Any] | None] = []
        self._new: dict[int, Any] = {}
        self.save_generator(torch.default_generator)
        self._save_accelerator_generators()
        for module in modules:
            self.save_module(module)

    def restore(self) -> None:
        for undo in reversed(self._undo.values()):
            undo()
        for table, saved in zip(self._tables, self._contents, strict=True):
            if saved:
                size = len(table)
                table.update(saved)
                if size == len(table) == len(saved):
                    continue
            table.clear()
            if saved:
                table.update(saved)
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient

    def has_module(self, module: Any) -> bool:
        return id(module) in self._modules

    def save_module(self, module: Any) -> None:
        self._modules[id(module)] = module
        # A model that is still building itself has no earlier state to go back to.
        is_lazy = isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
        if is_lazy or gradbridge_keras.is_layer(module):
            return
        for table in internals.module_tables(module):
            self._tables.append(table)
            self._contents.append(table.copy() if table else None)
        for _, buffer in internals.own_buffers(module):
            if buffer is not None:
                self._save_values(buffer)
                self.save_identity(buffer, known=True)
        if isinstance(module, torch.jit.ScriptModule):
            for tensor in (*module.parameters(), *module.buffers()):
                self._save_values(tensor)

    def save_generator(self, generator: Any) -> None:
        if ("generator", id(generator)) not in self._undo:
            self._undo["generator", id(generator)] = partial(generator.set_state, generator.get_state())

    def note_new(self, parameter: Any) -> None:
        self._new[id(parameter)] = parameter

    def save_if_kept(self, tensors: Iterable[Any]) -> None:
        """Save those of the tensors that share memory with the model, its gradients or its arguments."""
        for tensor in tensors:
            if self._is_old_parameter(tensor) or id(storage_of(tensor)) in self._protected_storages:
                self._save_values(tensor)

    def shift(self, tensors: Sequence[Any]) -> None:
        """Give tensors other values until `restore`."""
        self.save_if_kept(tensors)
        for tensor in tensors:
            if tensor.layout == torch.strided and not tensor.is_nested:
                offsets = torch.arange(tensor.numel(), device=tensor.device).cos().reshape(tensor.shape)
                tensor.data.add_(offsets.to(tensor.dtype), alpha=0.1)

    def save_identity(self, tensor: Any, known: bool = False) -> None:
        """Save the memory that a tensor points to, and its flag."""
        key = ("identity", id(tensor))
        if key not in self._undo and (
            known or self._is_old_parameter(tensor) or id(tensor) in self._protected_ids
        ):
            self._undo[key] = partial(_reset, tensor, tensor.data, tensor.requires_grad)

    def save_gradients(self, leaves: Iterable[Any]) -> None:
        """The loss function is about to call `backward` itself."""
        known = {id(tensor) for tensor, _ in self._gradients}
        for leaf in leaves:
            if id(leaf) not in known:
                self._gradients.append((leaf, leaf.grad))
            if leaf.grad is not None:
                leaf.grad = leaf.grad.clone()

    def _is_old_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.nn.Parameter) and id(tensor) not in self._new

    @cached_property
    def _protected_ids(self) -> set[int]:
        return set(map(id, self._protected))

    @cached_property
    def _protected_storages(self) -> dict[int, Any]:
        tensors = [*self._protected, *(gradient for _, gradient in self._gradients if gradient is not None)]
        return {id(storage): storage for storage in map(storage_of, tensors) if storage is not None}

    def _save_values(self, tensor: Any) -> None:
        tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor
        is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        # Copying memory rather than tensors covers every view of it, and leaves version counters alone.
        storage = storage_of(tensor) if is_ordinary else None
        key = ("values", id(tensor if storage is None else storage))
        if key not in self._undo:
            if storage is None:
                self._undo[key] = partial(_copy_values, tensor, tensor.detach().clone())
            else:
                self._undo[key] = partial(_copy_memory, storage, storage.clone())

    def _save_accelerator_generators(self) -> None:
        device = torch.accelerator.current_accelerator()
        if device is None or not any(tensor.device.type == device.type for tensor in self._protected):
            return
        module = torch.get_device_module(device)
        for each in {tensor.device for tensor in self._protected if tensor.device.type == device.type}:
            self._undo["device", each.index or 0] = partial(
                module.set_rng_state, module.get_rng_state(each), each
            )


def _copy_values(tensor: Any, saved: Any) -> None:
    tensor.data.copy_(saved)


def _copy_memory(storage: Any, saved: Any) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)


def _reset(tensor: Any, data: Any, requires_grad: bool) -> None:
    if tensor.grad_fn is not None and not requires_grad and internals.base_of(tensor) is None:
        tensor.detach_()  # A buffer that was updated in place from a tensor with a history.
    if storage_of(tensor) is not storage_of(data) or (not data.is_nested and tensor.shape != data.shape):
        tensor.data = data
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
