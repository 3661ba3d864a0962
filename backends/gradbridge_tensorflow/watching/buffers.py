"""The variables in which a script adds gradients up, and whether it clears them between updates."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gradbridge.plugin import Handling, Monitor
from gradbridge_tensorflow.tracing import places


@dataclass
class _Buffer:
    name: str
    """The parameter whose gradients it holds."""
    is_ever_cleared: bool = False
    is_applied: bool = False
    has_news: bool = False
    """A gradient has been added since the last update."""


class Buffers:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._buffers: dict[int, _Buffer] = {}
        self._latest: dict[str, _Buffer] = {}
        self._bypassed: set[str] = set()

    def add(self, variable: Any, name: str) -> None:
        """The gradient of this parameter is added to a variable."""
        if (key := id(variable)) not in self._buffers:
            self._buffers[key] = _Buffer(name)
            weakref.finalize(variable, self._buffers.pop, key, None).atexit = False
        buffer = self._latest[name] = self._buffers[key]
        buffer.has_news = True

    def overwrite(self, variable: Any) -> None:
        if buffer := self._buffers.get(id(variable)):
            if buffer.has_news and self._monitor.tracing:
                self._monitor.handled(Handling("cleared", [buffer.name], places.here()))
            buffer.is_ever_cleared, buffer.has_news = True, False

    def bypass(self, names: Iterable[str]) -> None:
        """An update is handed fresh gradients for these, so their buffers serve something else."""
        self._bypassed.update(names)

    def apply(self, names: Iterable[str]) -> list[str]:
        """Note an update. Gives those for which it is handed what an earlier one has used."""
        buffers = [self._latest[n] for n in names if n in self._latest and n not in self._bypassed]
        reused = [buffer.name for buffer in buffers if buffer.is_applied and not buffer.is_ever_cleared]
        for buffer in buffers:
            buffer.is_applied, buffer.has_news = True, False
        return reused
