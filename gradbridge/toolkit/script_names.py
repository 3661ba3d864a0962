"""What the running script calls its values, and names that stay the same for the whole run."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gradbridge.toolkit.locator import Locator
from gradbridge.toolkit.nesting import Children

_MAX_DEPTH = 5
_MAX_MEMBERS = 2_000
_MAX_VISITS = 50_000
# A script that makes a new parameter in every step must not cost a search in every step.
_MAX_SEARCHES = 50
_CLOSED = (str, bytes, int, float, type(None), type, ModuleType, FunctionType)

Path = tuple[str, ...]


def script_variables(
    locator: Locator,
    is_wanted: Callable[[Any], bool],
    *,
    depth: int = _MAX_DEPTH,
    children: Children = lambda value: None,
) -> dict[int, tuple[str, Any]]:
    """The wanted values that the user's running code can reach, by `id`, each with its best name.

    That is the shortest path, except that `layer.W` beats `params.3`, and either beats a loop's variable.
    No code of the script runs, so `is_wanted` should look at `type(value)`: `isinstance` wakes lazy proxies.
    `children` opens a framework's own containers, and gives None for anything else.
    """
    lasting: list[tuple[Path, Any]] = []
    passing: list[tuple[Path, Any]] = []
    for frame, local_names in locator.user_scopes(sys._getframe()):
        loops = _loop_variables(frame.f_code)
        for name, value in (*list(frame.f_globals.items()), *local_names.items()):
            if isinstance(name, str) and name[:1].isalpha():
                (passing if name in loops else lasting).append(((name,), value))
    found: dict[int, tuple[str, Any]] = {}
    opened: set[int] = set()
    for roots in (lasting, passing):
        reached = [item for item in _walk(roots, depth, children, opened) if is_wanted(item[1])]
        for path, value in sorted(reached, key=lambda item: item[0][-1].isdigit()):
            found.setdefault(id(value), (".".join(path).removeprefix("self."), value))
    return found


def _walk(
    roots: Iterable[tuple[Path, Any]], depth: int, children: Children, opened: set[int]
) -> Iterator[tuple[Path, Any]]:
    """Nearest first. A private attribute is given, but not opened."""
    queue, visits = deque(roots), 0
    while queue:
        path, value = queue.popleft()
        if issubclass(type(value), _CLOSED):
            continue
        yield path, value
        if len(path) <= depth and visits < _MAX_VISITS and path[-1][:1] != "_" and id(value) not in opened:
            opened.add(id(value))
            members = list(itertools.islice(children(value) or _members(value), _MAX_MEMBERS))
            visits += len(members)
            queue.extend(((*path, str(key)), member) for key, member in members if type(key) in (str, int))


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, list):
        return enumerate(list.__iter__(value))
    if issubclass(kind, tuple):
        return zip(getattr(kind, "_fields", itertools.count()), tuple.__iter__(value), strict=False)
    try:
        return dict.items(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return ()


@functools.lru_cache(256)
def _loop_variables(code: CodeType) -> frozenset[str]:
    names: set[str] = set()
    is_target = False
    for instruction in dis.get_instructions(code):
        if is_target and instruction.opname == "STORE_FAST_LOAD_FAST":  # Two in one, from Python 3.13.
            names.add(instruction.argval[0])
            is_target = False
        elif is_target and instruction.opname.startswith("STORE_"):
            stored = instruction.argval
            names.update(stored if isinstance(stored, tuple) else [stored])
        elif instruction.opname not in ("UNPACK_SEQUENCE", "UNPACK_EX", "EXTENDED_ARG"):
            is_target = instruction.opname == "FOR_ITER"
    return frozenset(names)


class ScriptNames:
    """One name for each value, which never changes and is never given to another. Values are held weakly.

    `search` is a call of `script_variables`. `own_name` gives the name that a value carries itself, if any.
    """

    def __init__(
        self,
        search: Callable[[], dict[int, tuple[str, Any]]] = dict,
        own_name: Callable[[Any], str | None] = lambda value: None,
    ) -> None:
        self._search, self._own_name = search, own_name
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._counts: Counter[str] = Counter()
        self._searches = 0
        self._lock = threading.RLock()

    def get(self, value: Any) -> str | None:
        """The name of a value that has one already."""
        known = self._known.get(id(value))
        return known[1] if known is not None and known[0]() is value else None

    def of(self, values: Sequence[Any], default: Callable[[Any], str] = lambda value: "param") -> list[str]:
        """A value keeps its own name if that tells it apart, or else gets the script's name for it."""
        with self._lock:
            new = {id(value): value for value in values if self.get(value) is None}
            if new:
                self._searches += 1
            found = self._search() if new and self._searches <= _MAX_SEARCHES else {}
            others = [value for key, (_, value) in found.items() if key not in new]
            namesakes = Counter(map(self._own_name, [*new.values(), *others]))
            for key, value in new.items():
                name = self._own_name(value)
                if key in found and (not name or namesakes[name] > 1 or name in self._counts):
                    name = found[key][0]
                self._remember(value, self.claim(name or default(value)))
            return [self._known[id(value)][1] for value in values]

    def claim(self, name: str) -> str:
        """Take a name for good, with a number if it is taken already: w, w#2, w#3."""
        with self._lock:
            unique = name
            while unique in self._counts:
                self._counts[name] += 1
                unique = f"{name}#{self._counts[name]}"
            self._counts[unique] = 1
            return unique

    def _remember(self, value: Any, name: str) -> None:
        known, key = self._known, id(value)
        known[key] = weakref.ref(value, lambda _: known.pop(key, None)), name
