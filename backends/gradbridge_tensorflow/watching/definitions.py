"""The line that defined a layer or an operation of a functional Keras model.

Such a model runs with no frame of the user's between `fit` and the operation. So each step of it is called
through a frame that bears the file and line of its definition, and the stack then names that line.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from gradbridge.plugin import Location
from gradbridge_tensorflow import sites

Original = Callable[..., Any]

_FORWARD = (lambda call, args, kwargs: call(*args, **kwargs)).__code__


class Definitions:
    def __init__(self) -> None:
        self._places: weakref.WeakKeyDictionary[Any, Location | None] = weakref.WeakKeyDictionary()

    def note(self, operation: Any) -> None:
        self._places[operation] = sites.LOCATOR.here()

    def placing(self, prepare: Callable[[Any], Original]) -> Callable[[Any], Original]:
        """Wrap the function with which Keras gets what to call for each step of a model."""

        def placed(operation: Any) -> Original:
            call, place = prepare(operation), self._places.get(operation)
            if place is None or place.library is not None:
                return call
            name = place.function or "<module>"
            forward = FunctionType(
                _FORWARD.replace(co_filename=place.file, co_firstlineno=place.line, co_name=name), {}
            )
            return lambda *args, **kwargs: forward(call, args, kwargs)

        return placed
