"""Names for the variables of a watched script, which stay the same throughout the run."""

from __future__ import annotations

import dis
import itertools
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

from gradbridge.plugin import join_name
from gradbridge_theano.internals import Library
from gradbridge_theano.recognition import library_of
from gradbridge_theano.tracing.places import Places

_MAX_VISITS = 50_000
_MAX_MEMBERS = 5_000
_MAX_DEPTH = 5


class Names:
    def __init__(self, library: Library) -> None:
        self._library = library
        self.known: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._paths: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._uses: Counter[str] = Counter()

    def of(self, variables: Sequence[Any], frame: FrameType | None) -> dict[str, Any]:
        """A variable's own name if that tells it apart, or else the way in which the script reaches it."""
        new = [variable for variable in dict.fromkeys(variables) if variable not in self.known]
        if any(variable not in self._paths for variable in new):
            self._search(frame)
        namesakes = Counter(variable.name for variable in {*new, *self._paths} if variable.owner is None)
        for variable in new:
            is_clear = variable.name and namesakes[variable.name] < 2
            name = variable.name if is_clear else self._paths.get(variable) or variable.name
            name = name or self._by_position(variable, variables)
            self._uses[name] += 1
            self.known[variable] = name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"
        return {self.known[variable]: variable for variable in variables}

    def _by_position(self, variable: Any, variables: Sequence[Any]) -> str:
        place = Places(self._library).of(variable)
        return f"wrt.{variables.index(variable)}{f'@line{place.line}' if place else ''}"

    def _search(self, frame: FrameType | None) -> None:
        for each, names in self._library.locator.user_scopes(frame):
            # layer.W says more than params.3.
            for path, variable in sorted(_reachable(each, names), key=lambda found: _is_indexed(found[0])):
                self._paths.setdefault(variable, path)


def _is_indexed(path: str) -> bool:
    return path.rpartition(".")[2].isdigit()


def _reachable(frame: FrameType, local_names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The symbolic variables in and below a frame's locals, nearest first."""
    passing = _loop_variables(frame)
    # From Python 3.12 on, a module's frame shows only a comprehension's locals while that runs.
    outer = frame.f_globals if frame.f_code.co_name == "<module>" else {}
    names = list({**outer, **local_names}.items())
    queue = deque((name, value, 0) for name, value in names if name[:1].isalpha() and name not in passing)
    seen = set()
    for _ in range(_MAX_VISITS):
        if not queue:
            return
        path, value, depth = queue.popleft()
        if library_of(value):
            yield path, value
        elif id(value) not in seen and depth < _MAX_DEPTH:
            seen.add(id(value))
            queue.extend((join_name(path, key), member, depth + 1) for key, member in _members(value))


def _loop_variables(frame: FrameType) -> set[str]:
    names: set[str] = set()
    is_target = False
    for instruction in dis.get_instructions(frame.f_code):
        if is_target and instruction.opname.startswith("STORE_"):
            stored = instruction.argval
            names.update(stored if isinstance(stored, tuple) else [stored])
        elif instruction.opname not in ("UNPACK_SEQUENCE", "EXTENDED_ARG"):
            is_target = instruction.opname == "FOR_ITER"
    return names


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    """Only what can be read without running the user's code."""
    kind = type(value)
    if kind in (list, tuple):
        return enumerate(value[:_MAX_MEMBERS])
    if issubclass(kind, (type, ModuleType)):
        return ()
    try:
        members = value if issubclass(kind, dict) else object.__getattribute__(value, "__dict__")
        first = list(itertools.islice(dict.items(members), _MAX_MEMBERS))
    except (AttributeError, TypeError):
        return ()
    return [(key, member) for key, member in first if type(key) in (str, int)]
