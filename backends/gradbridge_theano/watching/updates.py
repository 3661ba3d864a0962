"""Which variables a watched script trains. Updates and `set_value` are this library's optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gradbridge.plugin import Monitor
from gradbridge_theano.recognition import is_shared


class Training:
    def __init__(self, monitor: Monitor, names: Mapping[Any, str]) -> None:
        self._monitor, self._names = monitor, names
        self._updated: weakref.WeakSet[Any] = weakref.WeakSet()
        self._assigned: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_optimizer = False
        self._written: set[str] = set()
        self._models: set[frozenset[str]] = set()
        self._computed: set[str] = set()

    def update(self, variables: Iterable[Any]) -> None:
        self._updated.update(variables)

    def assign(self, variable: Any) -> None:
        if variable in self._names and variable not in self._assigned:
            self._assigned.add(variable)
            self.report()

    def differentiate(self, model: Collection[str], computed: Collection[str]) -> None:
        """The gradient of one cost was asked for `model`, and a function computes it for `computed`."""
        self._models.add(frozenset(model))
        self._computed.update(computed)

    def report(self) -> None:
        """Call it only once training has begun, when the functions that belong together all exist."""
        names = dict(self._names)
        self._monitor.inputs([name for variable, name in names.items() if not is_shared(variable)])
        self._has_optimizer |= any(variable in self._updated for variable in names)
        self._written.update(n for v, n in names.items() if v in self._updated or v in self._assigned)
        if self._has_optimizer:  # Until an update writes a parameter, the script may have another optimizer.
            # What is written while its gradient is dropped follows something else, as a target network does.
            followers = self._written & (set().union(*self._models) - self._computed)
            self._monitor.fixed(followers)
            self._monitor.optimizer(self._written - followers, stepped=False)

    def close(self) -> None:
        self.report()
        for model in self._models:
            if model.isdisjoint(self._written):  # The script only wants to see these gradients.
                self._monitor.inputs(model)
