"""Names for the variables of a watched script, which stay the same throughout the run."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from gradbridge.plugin import ScriptNames, script_variables
from gradbridge_theano.internals import Library
from gradbridge_theano.recognition import library_of
from gradbridge_theano.tracing.places import Places


class Names:
    def __init__(self, library: Library) -> None:
        self._places = Places(library)
        search = partial(script_variables, library.locator, lambda value: library_of(value) is not None)
        self._names = ScriptNames(search, lambda variable: variable.name)
        self.known: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def of(self, variables: Sequence[Any]) -> dict[str, Any]:
        def by_position(variable: Any) -> str:
            place = self._places.of(variable)
            return f"wrt.{variables.index(variable)}{f'@line{place.line}' if place else ''}"

        names = self._names.of(variables, by_position)
        self.known.update(zip(variables, names, strict=True))
        return dict(zip(names, variables, strict=True))
