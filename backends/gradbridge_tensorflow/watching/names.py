"""Names for the variables of a script, which stay the same for the whole run."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import tensorflow as tf

import gradbridge_keras
from gradbridge.plugin import container_items, join_name
from gradbridge_tensorflow.parameters import is_variable, own_name, unwrapped
from gradbridge_tensorflow.tracing import places

_MAX_MEMBERS = 200
_MAX_VISITS = 20_000


class Names:
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._counts: Counter[str] = Counter()
        self._tensors: dict[object, str] = {}
        self._lock = threading.Lock()

    def get(self, value: Any) -> str | None:
        """The name of a variable that has one already."""
        inner = unwrapped(value)
        reference, name = self._known.get(id(inner), (None, None))
        return name if reference is not None and reference() is inner else None

    def of(self, values: Sequence[Any]) -> list[str]:
        """A variable keeps its own name if that tells it apart, or else gets the script's name for it."""
        with self._lock:
            new = [value for value in values if is_variable(value) and self.get(value) is None]
            own = [own_name(value) for value in new]
            repeats = Counter(own) + self._counts
            vague = [
                value
                for value, name in zip(new, own, strict=True)
                if name is None or (repeats[name] > 1 and not gradbridge_keras.is_variable(value))
            ]
            paths = _paths_in_script(vague) if vague else {}
            for value, name in zip(new, own, strict=True):
                self._add(value, paths.get(id(value)) or name or "Variable")
            return [self.get(value) or self._of_tensor(value, index) for index, value in enumerate(values)]

    def _of_tensor(self, tensor: Any, index: int) -> str:
        """A script makes such a tensor anew on each step, so it is known by the line that asks for it."""
        place = places.here()
        key = (place and place.site, index)
        if key not in self._tensors:
            path = _paths_in_script([tensor]).get(id(tensor), "tensor")
            name = f"{path} (tensor)" if path in self._counts else path
            count = sum(other.partition("#")[0] == name for other in self._tensors.values())
            self._tensors[key] = f"{name}#{count + 1}" if count else name
        return self._tensors[key]

    def _add(self, value: Any, name: str) -> None:
        if self.get(value) is None:
            self._counts[name] += 1
            count, inner = self._counts[name], unwrapped(value)
            key = id(inner)
            reference = weakref.ref(inner, lambda _: self._known.pop(key, None))
            self._known[key] = (reference, name if count == 1 else f"{name}#{count}")


def _paths_in_script(wanted: Iterable[Any]) -> dict[int, str]:
    """Search the running script's own variables, breadth first, for the shortest path to each value."""
    missing, found = {id(value) for value in wanted}, {}
    queue = [item for scope in _scopes() for item in list(scope.items()) if not item[0].startswith("__")]
    seen = set()
    for path, value in itertools.islice(queue, _MAX_VISITS):
        if id(value) in missing and id(value) not in found:
            found[id(value)] = path
        elif id(value) not in seen and len(found) < len(missing):
            seen.add(id(value))
            queue += [(join_name(path, key), member) for key, member in _members(value)]
    return found


def _scopes() -> Iterator[dict[str, Any]]:
    for frame, names in places.LOCATOR.user_scopes(sys._getframe()):
        yield from (frame.f_globals, names)


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    """Only plain containers, modules and the script's own objects are opened, so no code of theirs runs."""
    if isinstance(value, (dict, list, tuple)):
        return itertools.islice(container_items(value) or (), _MAX_MEMBERS)
    source = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    is_own = not isinstance(value, (type, ModuleType)) and source and places.LOCATOR.is_user_file(source)
    if isinstance(value, tf.Module) or is_own:
        return [item for item in getattr(value, "__dict__", {}).items() if not item[0].startswith("_self_")]
    return ()
