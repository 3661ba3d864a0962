"""Names for the variables of a script, which stay the same for the whole run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import gradbridge_keras
from gradbridge.plugin import ScriptNames, script_variables
from gradbridge_tensorflow.parameters import is_variable, own_name, unwrapped
from gradbridge_tensorflow.tracing import places


class Names:
    def __init__(self) -> None:
        self._names = ScriptNames(self._search, lambda inner: self._own.get(id(inner)) or own_name(inner))
        self._own: dict[int, str] = {}
        """The paths of the Keras variables that are being named, by the `id` of the tf.Variable inside."""
        self._tensors: dict[object, str] = {}

    def get(self, value: Any) -> str | None:
        """The name of a variable that has one already."""
        return self._names.get(unwrapped(value))

    def of(self, values: Sequence[Any]) -> list[str]:
        known = list(map(self.get, values))
        if new := [
            value for value, name in zip(values, known, strict=True) if not name and is_variable(value)
        ]:
            self._own = {id(unwrapped(v)): v.path for v in new if gradbridge_keras.is_variable(v)}
            self._names.of(list(map(unwrapped, new)), lambda _: "Variable")
            self._own = {}
        return [
            name or self.get(value) or self._of_tensor(value, index)
            for index, (value, name) in enumerate(zip(values, known, strict=True))
        ]

    def _search(self) -> dict[int, tuple[str, Any]]:
        return _in_script(lambda value: issubclass(type(value), tf.Variable) and id(value) not in self._own)

    def _of_tensor(self, tensor: Any, index: int) -> str:
        """A script makes such a tensor anew on each step, so it is known by the line that asks for it."""
        place = places.here()
        key = (place and place.site, index)
        if key not in self._tensors:
            path, _ = _in_script(lambda value: value is tensor).get(id(tensor), ("tensor", None))
            self._tensors[key] = self._names.claim(path)
        return self._tensors[key]


def _in_script(is_wanted: Callable[[Any], bool]) -> dict[int, tuple[str, Any]]:
    return script_variables(places.LOCATOR, is_wanted)
