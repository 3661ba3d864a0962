"""Finding a script's models, optimizers and variable names, which nobody has passed in."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import torch

import gradbridge_keras
from gradbridge_torch import internals
from gradbridge_torch.tracing.places import LOCATOR

_MAX_DEPTH = 2
_MAX_MEMBERS = 1000


class Census(NamedTuple):
    models: list[Any]
    """The modules that are no other module's child."""
    optimizers: list[Any]
    scales_loss: bool


def take_census() -> Census:
    """Look through all live objects, so that those made before the watch began are found too."""
    keras_scaler = getattr(getattr(sys.modules.get("keras"), "optimizers", None), "LossScaleOptimizer", ())
    wanted = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, keras_scaler)
    objects = gc.get_objects()
    # By type, since isinstance would wake lazy proxies.
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, wanted)}
    found = [each for each in objects if type(each) in kinds]
    modules = [each for each in found if isinstance(each, torch.nn.Module) and internals.is_initialised(each)]
    children = {id(child) for module in modules for child in _children(module) if child is not module}
    return Census(
        [module for module in modules if id(module) not in children],
        [each for each in found if isinstance(each, torch.optim.Optimizer) and hasattr(each, "param_groups")],
        any(
            isinstance(each, keras_scaler) or (isinstance(each, torch.amp.GradScaler) and each.is_enabled())
            for each in found
        ),
    )


def _children(module: Any) -> list[Any]:
    layers = internals.keras_sublayers(module) if gradbridge_keras.is_layer(module) else []
    return [*module.children(), *layers]


def script_variables() -> dict[int, tuple[str, Any]]:
    """The modules and tensors that the user's running code can name, each with its shortest name."""
    level = [(name, value) for scope in _user_scopes() for name, value in scope.items() if name[:1] != "_"]
    found: dict[int, tuple[str, Any]] = {}
    opened: set[int] = set()
    for depth in range(_MAX_DEPTH + 1):
        deeper: list[tuple[str, Any]] = []
        for name, value in level:
            if issubclass(type(value), (torch.nn.Module, torch.Tensor)):
                found.setdefault(id(value), (name.removeprefix("self."), value))
            if depth < _MAX_DEPTH and id(value) not in opened:
                opened.add(id(value))
                deeper += [
                    (f"{name}.{key}", member)
                    for key, member in islice(_members(value), _MAX_MEMBERS)
                    if str(key)[:1] != "_"
                ]
        level = deeper
    return found


def stored_names(tensors: Sequence[Any]) -> dict[int, str]:
    """The keys under which a library keeps these tensors, as Pyro does in its parameter store."""
    wanted = set(map(id, tensors))
    tables = [table for table in gc.get_referrers(*tensors) if type(table) is dict]
    names = [
        {id(v): key for key, v in list(t.items()) if id(v) in wanted and isinstance(key, str)} for t in tables
    ]
    return max(names, key=len, default={})


def _user_scopes() -> Iterator[dict[str, Any]]:
    for frame, names in LOCATOR.user_scopes(sys._getframe()):
        yield from (dict(frame.f_globals), names)


def _members(value: Any) -> Iterator[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return iter(dict.items(value))
    if issubclass(kind, (list, tuple)):
        return enumerate(value)
    if issubclass(kind, (type, ModuleType)):
        return iter(())
    try:
        return iter(dict(object.__getattribute__(value, "__dict__")).items())
    except AttributeError:
        return iter(())
