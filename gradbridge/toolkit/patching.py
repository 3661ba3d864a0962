"""Temporary patches that can overlap, across threads too, and always come off."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ClassMethodDescriptorType, ModuleType
from typing import Any

from gradbridge.errors import describe_type
from gradbridge.toolkit.frames import hide_frames

Around = Callable[..., Any]
"""Called as `around(original, *args, **kwargs)` in place of the patched function."""

_ABSENT = object()
_lock = threading.RLock()


class _Slot:
    """One patched attribute and the interceptors that are active on it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.own_value = vars(owner).get(name, _ABSENT)
        self.interceptors: tuple[tuple[Around, int | None], ...] = ()
        found = _look_up(owner, name)
        binding: Any = type(found) if isinstance(found, (classmethod, staticmethod)) else None
        original = found.__func__ if binding else found
        if isinstance(found, ClassMethodDescriptorType):  # A class method written in C.
            binding = classmethod
        elif isinstance(found, property):
            binding, original = found.getter, found.fget
        if not callable(original):
            raise TypeError(
                f"Only a function, a method or a property can be intercepted, and {name!r} is a "
                f"{describe_type(found)}."
            )
        self.original, self.has_aliases = found, False

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            call = original
            for around, thread in self.interceptors:
                if thread is None or thread == threading.get_ident():
                    call = functools.partial(around, call)
            try:
                return call(*args, **kwargs)
            except BaseException as error:
                hide_frames(error)
                raise

        self.replacement: Any = binding(patched) if binding else patched

    def take_aliases(self) -> None:
        if not self.has_aliases:
            self.has_aliases = True
            _rebind(self.original, self.replacement)

    def remove(self) -> None:
        replacement, self.replacement = self.replacement, None  # It refers back to this slot.
        if self.has_aliases:
            _rebind(replacement, self.original)
        # If someone has patched on top, theirs stays, and ours has become a plain pass-through.
        if vars(self.owner).get(self.name) is not replacement:
            return
        if self.own_value is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.own_value)


def _rebind(old: Any, new: Any) -> None:
    """Replace an object among the globals of every module."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            space = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
            if id(old) in map(id, list(space.values())):
                space.update({name: new for name, value in list(space.items()) if value is old})


def _look_up(owner: Any, name: str) -> Any:
    if not isinstance(owner, type):
        return getattr(owner, name)
    for kind in owner.__mro__:
        if name in vars(kind):
            return vars(kind)[name]  # Unbound, unlike what getattr gives for a classmethod.
    raise AttributeError(f"{owner.__qualname__} has no attribute {name!r}")


_slots: dict[tuple[int, str], _Slot] = {}


@contextmanager
def intercept(
    owner: Any, name: str, around: Around, *, all_threads: bool = False, aliases: bool = False
) -> Iterator[None]:
    """Route a module's function, a class's method or the reading of a property through `around` until exit.

    Other threads call the original unless `all_threads` is set. With `aliases`, a module's function is also
    replaced in every module that has imported it by name. It stays one object, as pickle needs.
    A reference to the patched function that outlives the block calls the original.
    """
    key = (id(owner), name)
    entry = (around, None if all_threads else threading.get_ident())
    try:
        with _lock:
            if key not in _slots:
                _slots[key] = _Slot(owner, name)
                setattr(owner, name, _slots[key].replacement)
            _slots[key].interceptors += (entry,)
            if aliases:
                _slots[key].take_aliases()
        yield
    finally:
        with _lock:
            if slot := _slots.get(key):
                slot.interceptors = tuple(other for other in slot.interceptors if other is not entry)
                if not slot.interceptors:
                    _slots.pop(key).remove()
