"""Undoing what a rule does to Python's state when it is run again, and keeping it from printing."""

from __future__ import annotations

import operator
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial
from itertools import islice
from threading import get_ident
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from gradbridge.toolkit.locator import Locator
from gradbridge.toolkit.quiet import without_warnings

_MAX_OBJECTS = 20_000
_MAX_MEMBERS = 200
"""Of one container. A longer one holds data, and only its own contents are saved."""
_MAX_ARRAY_BYTES = 2**26
_ABSENT = object()


@contextmanager
def undisturbed(holders: Iterable[object]) -> Iterator[None]:
    """On exit, restore the global generators and what the user's code can reach from `holders`."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        _Saver(stack.callback).save(holders)
        stack.enter_context(redirect_stdout(_Muted(sys.stdout)))
        stack.enter_context(redirect_stderr(_Muted(sys.stderr)))
        stack.enter_context(without_warnings())
        stack.enter_context(np.errstate(all="ignore"))
        yield


class _Muted:
    """A stream that drops what this thread writes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, get_ident()

    def write(self, text: str) -> int:
        return len(text) if get_ident() == self._thread else int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Saver:
    """Objects of libraries are left alone, since other threads may be using them."""

    def __init__(self, on_exit: Callable[..., object]) -> None:
        self._on_exit, self._is_user_file = on_exit, Locator().is_user_file

    def save(self, holders: Iterable[object]) -> None:
        pending: deque[object] = deque(holders)
        seen: dict[int, object] = {}
        while pending and len(seen) < _MAX_OBJECTS:
            value = pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                pending.extend(islice(self._save_one(value), _MAX_MEMBERS))

    def _save_one(self, value: Any) -> Iterable[object]:
        """Save one object, and return those that it refers to."""
        kind = type(value)
        if kind in (dict, OrderedDict, defaultdict, Counter):
            self._on_exit(_restore_mapping, value, dict(value))
            return list(value.values())
        if kind in (list, deque, set):
            self._on_exit(_restore_members, value, list(value))
            return list(value)
        if kind is tuple:
            return tuple(value)
        if kind is FunctionType:
            return self._save_function(value)
        if kind is CellType:
            with suppress(ValueError):  # It is empty.
                self._on_exit(setattr, value, "cell_contents", value.cell_contents)
                return [value.cell_contents]
        elif kind in (MethodType, staticmethod, classmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        elif kind is partial:
            return [value.func, value.args, value.keywords]
        elif issubclass(kind, type) and self._is_users_class(value):
            self._on_exit(_restore_class, value, dict(vars(value)))
            return [*vars(value).values(), *value.__bases__]
        elif kind is SimpleNamespace or self._is_users_module(value) or self._is_users_class(kind):
            return [getattr(value, "__dict__", None), kind]
        else:
            self._save_numbers(value)
        return ()

    def _save_numbers(self, value: Any) -> None:
        """Arrays and random generators, which refer to nothing else."""
        kind = type(value)
        if kind is np.ndarray and value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
            self._on_exit(np.copyto, value, value.copy())
        elif kind is np.random.Generator:
            self._on_exit(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif kind is np.random.RandomState:
            self._on_exit(value.set_state, value.get_state(legacy=False))
        elif kind is random.Random:
            self._on_exit(value.setstate, value.getstate())

    def _save_function(self, function: Any) -> list[object]:
        held = list(function.__closure__ or ())  # A library's wrapper holds the user's function there.
        if not self._is_user_file(function.__code__.co_filename):
            return [cell.cell_contents for cell in held if _holds_function(cell)]
        scope = function.__globals__
        names = {name: scope.get(name, _ABSENT) for name in _names_in(function.__code__)}
        self._on_exit(_restore_names, scope, names)
        return [*held, *names.values(), function.__defaults__, vars(function)]

    def _is_users_module(self, value: object) -> bool:
        file = vars(value).get("__file__") if type(value) is ModuleType else None
        return isinstance(file, str) and self._is_user_file(file)

    def _is_users_class(self, kind: type) -> bool:
        return kind.__module__ == "__main__" or self._is_users_module(sys.modules.get(kind.__module__))


def _holds_function(cell: CellType) -> bool:
    with suppress(ValueError):
        return type(cell.cell_contents) is FunctionType
    return False


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _restore_mapping(mapping: MutableMapping[Any, Any], saved: dict[Any, Any]) -> None:
    _restore_names(mapping, {**dict.fromkeys(mapping, _ABSENT), **saved})


def _restore_names(mapping: MutableMapping[Any, Any], saved: dict[Any, Any]) -> None:
    for name, value in saved.items():
        if value is _ABSENT:
            mapping.pop(name, None)
        elif mapping.get(name, _ABSENT) is not value:
            mapping[name] = value


def _restore_members(container: Any, saved: list[Any]) -> None:
    if not _are_same(container, saved):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)


def _restore_class(kind: type, saved: dict[str, Any]) -> None:
    for name in vars(kind).keys() - saved.keys():
        delattr(kind, name)
    for name, value in saved.items():
        if vars(kind).get(name, _ABSENT) is not value:
            setattr(kind, name, value)
