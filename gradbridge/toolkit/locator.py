"""Finding the user's line on a stack, among those of libraries and frameworks."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from gradbridge.evidence.location import Location
from gradbridge.toolkit.frames import is_stand_in

Frame = tuple[str, int, str]
"""File, line and function name."""
ModuleCall = tuple[str | None, FrameType, FrameType | None, FrameType | None]
"""A submodule's path, the frame that runs it, and the library's and the user's frame above that."""


_USER, _LIBRARY, _HIDDEN = range(3)
_MAX_PLACES = 2**16
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# Asked of a module, since sys.prefix may name another folder than the one that Python imports from.
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.path.realpath(inspect.__file__)), "")


def call_user_code(function: Callable[..., Any], *args: Any) -> Any:
    """Frames above this call belong to whoever started gradbridge, and are never at fault."""
    return function(*args)


_BOUNDARY_CODE = call_user_code.__code__
_sources: list[str] = []
_locators: weakref.WeakSet[Locator] = weakref.WeakSet()


@contextmanager
def counted_as_source(paths: Sequence[str]) -> Iterator[None]:
    """Until exit, what lies at or below these real paths is the user's code, wherever it is installed."""

    def forget() -> None:
        for locator in _locators if paths else ():
            locator._kinds.clear()
            locator._seen.clear()

    _sources.extend(paths)
    forget()
    try:
        yield
    finally:
        for path in paths:
            _sources.remove(path)
        forget()


class Locator:
    """Finds the location of an operation on a stack.

    `packages` are the import names of the framework and of the backend. Their frames are never shown.
    """

    def __init__(self, *packages: str) -> None:
        self._hidden = tuple(path for name in ("gradbridge", *packages) for path in _package_paths(name))
        self._kinds: dict[str, int] = {}
        # By instruction. The code objects are kept, so that no others take their identities.
        self._seen: dict[tuple[object, ...], tuple[Location, CodeType, CodeType]] = {}
        _locators.add(self)

    def here(self, inside: ModuleCall | None = None) -> Location | None:
        """The location of the code that is running now, perhaps `inside` a submodule of the model."""
        library, user = self._callers(sys._getframe(1), inside)
        # With no user frame the model itself is installed, and its line is the best answer.
        if (user := user or library) is None:
            return None
        # This runs for every operation, and asking a frame for its line costs a scan of its function.
        inner, module = library or user, inside[0] if inside else None
        key = (id(user.f_code), user.f_lasti, id(inner.f_code), inner.f_lasti, module)
        seen = self._seen.get(key)
        if seen is None:
            if len(self._seen) >= _MAX_PLACES:
                self._seen.clear()
            location = Location(*_frame_of(user), library and Location(*_frame_of(library)), module)
            seen = self._seen[key] = location, user.f_code, inner.f_code
        return seen[0]

    def entering(self, path: str | None, inside: ModuleCall | None = None) -> ModuleCall:
        """Note that the caller is about to run the submodule at `path`. Drop the result as it returns.

        Given that, `here` names the submodule, and does not search the frames above it again.
        """
        frame = sys._getframe(1)
        return (path, frame, *self._callers(frame, inside))

    def of_error(self, error: BaseException) -> Location | None:
        """The location at which an exception was raised."""
        steps = traceback.walk_tb(error.__traceback__)
        return self.in_frames([(f.f_code.co_filename, line, f.f_code.co_name) for f, line in steps][::-1])

    def in_frames(self, frames: Iterable[Frame]) -> Location | None:
        """The location on a recorded stack, given innermost frame first."""
        library: list[Frame] = []
        for frame in frames:
            kind = self._classify(frame[0])
            if kind == _USER:
                return _located(*library, frame)
            if kind == _LIBRARY:
                library = library or [frame]
            elif (frame[0], frame[2]) == (_BOUNDARY_CODE.co_filename, _BOUNDARY_CODE.co_name):
                break
        # With no user frame the model itself is installed, and its line is the best answer.
        return _located(*library, *library)

    def user_scopes(self, frame: FrameType | None) -> list[tuple[FrameType, dict[str, Any]]]:
        """The user's frames at and above `frame`, each with a copy of its locals.

        Outermost first, where a model is `generator` rather than a helper's `net`.
        """
        scopes = []
        while frame is not None:
            if self.is_user_file(frame.f_code.co_filename) and not is_stand_in(frame):
                scopes.append((frame, _locals_of(frame)))
            frame = frame.f_back
        return scopes[::-1]

    def is_user_file(self, file: str) -> bool:
        """Whether a file is neither the framework's, nor a library's, nor part of Python."""
        return self._classify(file) == _USER

    def is_library_class(self, cls: type) -> bool:
        """Whether it is defined in an installed package other than the framework."""
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        return file is not None and self._classify(file) == _LIBRARY

    def _callers(
        self, frame: FrameType | None, inside: ModuleCall | None
    ) -> tuple[FrameType | None, FrameType | None]:
        """The innermost frame of the user's, after the innermost one of a library beneath it."""
        kinds, library = self._kinds, None
        while frame is not None:
            if inside and frame is inside[1]:
                return library or inside[2], inside[3]
            code = frame.f_code
            kind = kinds.get(code.co_filename)
            if kind is None:
                kind = self._classify(code.co_filename)
            if kind == _USER:
                break
            if library is None and kind == _LIBRARY:
                library = frame
            frame = None if code is _BOUNDARY_CODE else frame.f_back
        return library, frame

    def _classify(self, file: str) -> int:
        if file not in self._kinds:
            self._kinds[file] = _kind_of(file, self._hidden)
        return self._kinds[file]


def _kind_of(file: str, hidden: tuple[str, ...]) -> int:
    if file.startswith((*hidden, "<frozen ", "<__array_function__")):
        return _HIDDEN
    # Package managers reach one file by several paths, through links to it or to a folder above it.
    real = os.path.realpath(file)
    if (real + os.sep).startswith(tuple(os.path.join(path, "") for path in _sources)):
        return _USER
    if _INSTALL_FOLDERS.intersection([*file.split(os.sep), *real.split(os.sep)]):
        return _LIBRARY
    return _HIDDEN if real.startswith(_STANDARD_LIBRARY) else _USER


@functools.lru_cache(_MAX_PLACES)  # One object for each line keeps a graph of a million operations small.
def _located(*frames: Frame) -> Location | None:
    """The location for a library's frame, if there is one, followed by the user's."""
    return Location(*frames[-1], _located(*frames[:-1])) if frames else None


def _frame_of(frame: FrameType) -> Frame:
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def _locals_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 a function's frame keeps this snapshot, and with it what the script deletes later.
    is_ours_alone = sys.getrefcount(snapshot) <= 3
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_ours_alone:
        snapshot.clear()
    return found


def _package_paths(name: str) -> list[str]:
    module = sys.modules.get(name)
    if module is not None and hasattr(module, "__path__"):
        return [os.path.join(folder, "") for folder in module.__path__]
    spec = module.__spec__ if module is not None else importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return []
    is_package = os.path.basename(spec.origin) == "__init__.py"
    return [os.path.join(os.path.dirname(spec.origin), "") if is_package else spec.origin]
