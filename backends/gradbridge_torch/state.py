"""Putting back what a forward pass changes.

Buffers and module attributes are saved ahead. Any other tensor that is older than the call is copied when the
trace sees a write coming.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn.modules.lazy import LazyModuleMixin

import gradbridge_keras
from gradbridge_torch import internals
from gradbridge_torch.measuring import is_dtensor
from gradbridge_torch.tracing.places import called_by_keras
from gradbridge_torch.tracing.values import storage_of, tensors_in

Undo = Callable[[], object]


class SavedState:
    def __init__(self, modules: Iterable[Any], tensors: Sequence[Any]) -> None:
        self._protected = list(tensors)
        self._gradients = {id(tensor): (tensor, tensor.grad) for tensor in tensors if tensor.is_leaf}
        self._undo: dict[tuple[str, int], Undo] = {}
        self._holders: dict[int, Any] = {}
        self._tables: list[dict[str, Any]] = []
        self._contents: list[dict[str, Any] | None] = []
        self._new: dict[int, Any] = {}
        self._new_storages: WeakValueDictionary[int, Any] = WeakValueDictionary()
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
        for tensor, gradient in self._gradients.values():
            if tensor.grad is not gradient:
                tensor.grad = gradient

    def has_module(self, module: Any) -> bool:
        return id(module) in self._holders

    def save_module(self, module: Any) -> None:
        self._holders[id(module)] = module
        # A model that is still building itself has no earlier state to go back to.
        is_lazy = isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
        if is_lazy or gradbridge_keras.is_layer(module):
            return
        self._save_tables(internals.module_tables(module))
        for _, buffer in internals.own_buffers(module):
            if buffer is not None:
                self._save_values(buffer)
                self.save_identity(buffer, known=True)
        if isinstance(module, torch.jit.ScriptModule):
            for tensor in (*module.parameters(), *module.buffers()):
                self._save_values(tensor)

    def save_optimizer(self, optimizer: Any) -> None:
        """A step adds to the optimizer's state. Its tensors are saved as they are written."""
        if self._is_first_sight(optimizer):
            state = optimizer.state
            self._save_tables([vars(optimizer), state, *state.values(), *optimizer.param_groups])

    def save_attributes(self, holder: Any) -> None:
        """For a scheduler or a loss scaler."""
        if self._is_first_sight(holder):
            own = vars(holder)
            self._save_tables([own, *(value for value in own.values() if isinstance(value, dict))])

    def save_generator(self, generator: Any) -> None:
        if ("generator", id(generator)) not in self._undo:
            self._undo["generator", id(generator)] = partial(generator.set_state, generator.get_state())

    def note_new(self, parameter: Any) -> None:
        if called_by_keras(sys._getframe()):
            # Keras initialises first and wraps then, so every later write is to be undone.
            self._new_storages.pop(id(storage_of(parameter)), None)
        else:
            self._new[id(parameter)] = parameter

    def note_made(self, result: Any, arguments: Sequence[Any]) -> None:
        """Memory that the call itself made has no earlier state, and may be a cache that outlives it."""
        if made := tensors_in([result]):
            given = [storage_of(tensor) for tensor in tensors_in(arguments)]
            for storage in map(storage_of, made):
                if storage is not None and not any(storage is other for other in given):
                    self._new_storages[id(storage)] = storage

    def save_if_kept(self, tensors: Iterable[Any]) -> None:
        """Save those of the tensors whose memory may be older than the call."""
        for tensor in tensors:
            if self._is_old(tensor):
                self._save_values(tensor)
                self.save_identity(tensor)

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
        if key not in self._undo and (known or self._is_old(tensor)):
            self._undo[key] = partial(_reset, tensor, tensor.data, tensor.requires_grad)

    def save_gradient(self, tensor: Any) -> None:
        """Its `grad` is about to be replaced."""
        if tensor.is_leaf:
            self._gradients.setdefault(id(tensor), (tensor, tensor.grad))

    def save_gradients(self, leaves: Iterable[Any]) -> None:
        """The loss function is about to call `backward` itself."""
        for leaf in leaves:
            self.save_gradient(leaf)
            if leaf.grad is not None:
                leaf.grad = leaf.grad.clone()

    def _is_old(self, tensor: Any) -> bool:
        key = id(storage_of(tensor))
        if key in self._protected_storages or id(tensor) in self._attributes:
            return True
        is_computed = internals.grad_fn_of(tensor) is not None and not isinstance(
            internals.base_of(tensor), torch.nn.Parameter
        )
        is_unbuilt = torch.nn.parameter.is_lazy(tensor)
        return not (is_computed or is_unbuilt or key in self._new_storages or id(tensor) in self._new)

    def _is_first_sight(self, holder: Any) -> bool:
        is_first = id(holder) not in self._holders
        self._holders[id(holder)] = holder
        return is_first

    def _save_tables(self, tables: Iterable[dict[Any, Any]]) -> None:
        for table in tables:
            self._tables.append(table)
            self._contents.append(table.copy() if table else None)

    @cached_property
    def _attributes(self) -> set[int]:
        """The tensors that modules held at the start, which may have a history from an earlier step."""
        return {id(tensor) for saved in self._contents if saved for tensor in tensors_in(saved.values())}

    @cached_property
    def _protected_storages(self) -> dict[int, Any]:
        return {id(storage): storage for storage in map(storage_of, self._protected) if storage is not None}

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
                self._undo[key] = partial(copy_memory, storage, storage.clone())

    def _save_accelerator_generators(self) -> None:
        device = internals.accelerator()
        if device is None or not any(tensor.device.type == device.type for tensor in self._protected):
            return
        module = torch.get_device_module(device)
        for each in {tensor.device for tensor in self._protected if tensor.device.type == device.type}:
            self._undo["device", each.index or 0] = partial(
                module.set_rng_state, module.get_rng_state(each), each
            )


def _copy_values(tensor: Any, saved: Any) -> None:
    tensor.data.copy_(saved)


def copy_memory(storage: Any, saved: Any) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)


def _reset(tensor: Any, data: Any, requires_grad: bool) -> None:
    if internals.grad_fn_of(tensor) is not None and not requires_grad and internals.base_of(tensor) is None:
        tensor.detach_()  # A buffer that was updated in place from a tensor with a history.
    if storage_of(tensor) is not storage_of(data) or (not data.is_nested and tensor.shape != data.shape):
        tensor.data = data
    if tensor.requires_grad != requires_grad and internals.base_of(tensor) is None and tensor.is_leaf:
        tensor.requires_grad = requires_grad
