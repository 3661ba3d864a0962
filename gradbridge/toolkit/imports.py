"""Running a function as soon as a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gradbridge.toolkit.frames import call_from, hide_frames

Callback = Callable[[str], None]
_IMPORT_DEPTH = 6  # Through importlib's own frames to the import statement, which a module's warnings name.


@contextmanager
def on_import(names: Collection[str], callback: Callback, failed: Callback) -> Iterator[None]:
    """Call back once for each name: now if it is imported already, or else when its import ends.

    `failed` is called instead if the module is there, but raises while it is imported.
    """
    finder = _Finder({name for name in names if name not in sys.modules}, callback, failed)
    present = [name for name in names if sys.modules.get(name) is not None]
    sys.meta_path.insert(0, finder)
    try:
        for name in present:
            callback(name)
        yield
    finally:
        finder.pending.clear()
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)


class _Finder(MetaPathFinder):
    def __init__(self, pending: set[str], callback: Callback, failed: Callback) -> None:
        self.pending, self.callback, self.failed = pending, callback, failed

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.pending or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec.loader, self)
                return spec
        return None

    def imported(self, name: str) -> None:
        if name in self.pending:
            self.pending.remove(name)
            self.callback(name)


class _NotifyingLoader(Loader):
    def __init__(self, loader: Loader, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        try:
            call_from(sys._getframe(1), self._loader.exec_module, (module,), {}, _IMPORT_DEPTH)
        except Exception as error:
            self._finder.failed(name)
            hide_frames(error)
            raise
        self._finder.imported(name)
