"""Loading plugins, and choosing the backend for a call."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import pluggy

from gradbridge.contract import hookspecs
from gradbridge.contract.backend import Backend
from gradbridge.contract.containment import contain_failures
from gradbridge.contract.problem import Problem
from gradbridge.debug import log_fallback
from gradbridge.errors import (
    BackendUnavailableError,
    GradbridgeWarning,
    UsageError,
    describe_error,
    describe_type,
)
from gradbridge.toolkit.nesting import container_items, leaves


class Registry:
    def __init__(self) -> None:
        self.manager = pluggy.PluginManager(hookspecs.PROJECT)
        self.manager.add_hookspecs(hookspecs)
        self.load_errors: dict[str, str] = {}
        self.backends: dict[str, Backend] = {}
        self._offered: dict[str, list[Backend]] = {}
        self._versions: dict[Backend, str | None] = {}

    def load_entry_points(self) -> None:
        # pluggy's own loader stops at the first entry point that raises, without naming it.
        for entry in importlib.metadata.entry_points(group=hookspecs.PROJECT):
            try:
                plugin = entry.load()
                if not self.manager.is_registered(plugin):
                    self.register(plugin, entry.name)
            except Exception as error:
                log_fallback(f"the plugin {entry.name!r} is left out")
                self.load_errors[entry.name] = describe_error(error)

    def register(self, plugin: object, name: str | None = None) -> None:
        name = name or self.manager.get_canonical_name(plugin)
        if self.manager.is_registered(plugin) or self.manager.has_plugin(name):
            raise UsageError(f"The plugin {name!r} is registered already.")
        try:
            self.manager.register(plugin, name)
            self.manager.check_pending()
            contain_failures(self.manager, plugin)
            self._offered[name] = self._backends_of(plugin)
        except BaseException:
            self.manager.unregister(plugin, name)
            raise
        self._index_backends()

    def unregister(self, plugin: object) -> None:
        name = self.manager.get_name(plugin)
        if name is None:
            raise UsageError(f"This {describe_type(plugin)} is not a registered plugin.")
        self.manager.unregister(plugin)
        del self._offered[name]
        self._index_backends()

    def version(self, backend: Backend) -> str | None:
        if self._versions.get(backend) is None:
            self._versions[backend] = backend.version()
        return self._versions[backend]

    def owner(self, value: Any) -> Backend | None:
        return next((backend for backend in self.backends.values() if backend.owns(value)), None)

    def named(self, name: str) -> Backend:
        backend = self.backends.get(name)
        if backend is None:
            raise BackendUnavailableError(f"There is no backend named {name!r}. {self._summary()}")
        if self.version(backend) is None:
            raise BackendUnavailableError(
                f"The {name} backend needs {backend.modules[0]}, which is not installed. "
                f"Install it, or gradbridge's {name!r} extra."
            )
        return backend

    def choose(self, problem: Problem, name: str | None = None) -> Backend:
        """The backend that was asked for, or the one that owns the arguments."""
        backend = self._matching(problem, name)
        if sentence := too_old(backend):
            raise BackendUnavailableError(sentence)
        return backend

    def _matching(self, problem: Problem, name: str | None) -> Backend:
        chosen = None if name is None else self.named(name)
        values = [(f"params.{path}".rstrip("."), leaf) for path, leaf in self._leaves(problem.params)]
        if all(value is None for _, value in values):
            raise UsageError(
                f"params ({describe_type(problem.params)}) holds no parameters. Pass the model, or a dict or "
                "list of its variables."
            )
        if not callable(problem.loss):
            values += [("the loss", leaf) for _, leaf in leaves(problem.loss)]
        owners = self._owners(values)
        if chosen is not None:
            if owners and not any(chosen.owns(value) for _, value in values):
                found = ", ".join(backend.name for backend in owners)
                raise UsageError(f"backend={name!r} was asked for, but the arguments belong to {found}.")
            return chosen
        if len(owners) > 1:
            found = "; ".join(f"{path} belongs to {backend.name}" for backend, path in owners.items())
            raise UsageError(f"The arguments mix frameworks: {found}. Diagnose each framework's part alone.")
        return next(iter(owners), None) or self._fall_back(problem, values[0][1])

    def kinds(self) -> dict[str, hookspecs.Explanation]:
        """The kinds of finding that plugins describe."""
        offers = reversed(self.manager.hook.gradbridge_kinds())
        return {kind: explanation for offer in offers for kind, explanation in offer.items()}

    def _leaves(self, tree: Any) -> Iterator[tuple[str, Any]]:
        def children(value: Any) -> Iterable[tuple[object, Any]] | None:
            members = container_items(value)
            is_model = members is not None and type(value) not in (dict, list, tuple) and self.owner(value)
            return None if is_model else members

        return leaves(tree, children)

    def _owners(self, values: Iterable[tuple[str, Any]]) -> dict[Backend, str]:
        owners: dict[Backend, str] = {}
        seen: set[type] = set()
        for path, value in values:
            if type(value) not in seen:
                seen.add(type(value))
                if backend := self.owner(value):
                    owners.setdefault(backend, path)
        return owners

    def _fall_back(self, problem: Problem, first: Any) -> Backend:
        willing = [backend for backend in self.backends.values() if backend.accepts(problem)]
        if len(willing) > 1:
            willing = [backend for backend in willing if any(map(backend.owns, problem.args))] or willing
        if len(willing) == 1:
            return willing[0]
        if willing:
            names = " or ".join(f"backend={backend.name!r}" for backend in willing)
            raise UsageError(
                f"Several backends can take parameters of type {describe_type(first)}. Pass {names}."
            )
        raise UsageError(
            f"No backend recognises parameters of type {describe_type(first)}. Pass a model, or the "
            f"framework's own variables. {self._summary()}"
        )

    def _summary(self) -> str:
        failures = "".join(f" The plugin {n!r} failed to load: {e}." for n, e in self.load_errors.items())
        return f"Backends: {', '.join(sorted(self.backends)) or 'none'}.{failures}"

    def _backends_of(self, plugin: object) -> list[Backend]:
        found: list[Backend] = []
        for implementation in self.manager.hook.gradbridge_backend.get_hookimpls():
            if implementation.plugin is plugin:
                offer: Any = implementation.function()
                found += offer if isinstance(offer, Iterable) else [offer] if offer is not None else []
        for backend in found:
            if not isinstance(backend, Backend):
                raise UsageError(f"gradbridge_backend returned a {describe_type(backend)}, not a Backend.")
        return found

    def _index_backends(self) -> None:
        # The newest plugin is asked first, and keeps a name that two of them use.
        backends: dict[str, Backend] = {}
        for offered in reversed(self._offered.values()):
            for backend in offered:
                backends.setdefault(backend.name, backend)
        self.backends = backends


def too_old(backend: Backend) -> str | None:
    """The sentence for a user whose imported framework is older than the backend supports."""
    for module, oldest in backend.oldest.items():
        version = str(getattr(sys.modules.get(module), "__version__", oldest))
        if () < _release(version) < _release(oldest):
            return f"gradbridge supports {module} {oldest} and newer, but this is {module} {version}."
    return None


@functools.cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


_lock = threading.RLock()
_registry: Registry | None = None


def registry() -> Registry:
    """The registry of this process. Installed plugins are loaded on first use."""
    global _registry
    with _lock:
        if _registry is None:
            _registry = Registry()
            _registry.load_entry_points()
            for name, error in _registry.load_errors.items():
                warnings.warn(f"The plugin {name!r} failed to load: {error}", GradbridgeWarning, stacklevel=2)
        return _registry


def register(plugin: object, name: str | None = None) -> None:
    """Add a plugin at run time: a module or an object with `@hookimpl` functions."""
    with _lock:
        registry().register(plugin, name)


def unregister(plugin: object) -> None:
    """Remove a plugin that was registered."""
    with _lock:
        registry().unregister(plugin)
