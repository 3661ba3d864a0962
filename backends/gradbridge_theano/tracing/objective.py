"""What is to be differentiated with respect to what, and on which values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradbridge.plugin import (
    Location,
    Parameter,
    frozen_cause,
)
from gradbridge_theano.internals import Library
from gradbridge_theano.parameters import Values, is_trainable, shape_of
from gradbridge_theano.tracing.places import Places


@dataclass(frozen=True)
class Objective:
    terms: Mapping[str, Any]
    variables: Mapping[str, Any]
    """The parameters by name."""
    known: Mapping[Any, Any] = field(default_factory=dict)
    """The `known_grads` of a watched call. Any other term starts with a gradient of one."""
    held: Mapping[Any, Location | None] = field(default_factory=dict)
    """The `consider_constant` of a watched call, with the place of that call."""
    location: Location | None = None
    """The watched call."""
    gradients: dict[tuple[str, ...], dict[str, Any]] = field(default_factory=dict, init=False)
    """The symbolic gradients that measurements have needed so far, by the names asked for."""

    @property
    def outputs(self) -> list[Any]:
        return [*self.terms.values(), *self.known.values()]

    @property
    def trainable(self) -> dict[str, Any]:
        return {name: variable for name, variable in self.variables.items() if is_trainable(variable)}

    def parameters(self, library: Library, values: Values) -> list[Parameter]:
        places = Places(library)
        return [
            Parameter(
                name,
                shape_of(variable, values),
                str(variable.type.dtype),
                frozen_cause(str(variable.type.dtype), is_trainable(variable)),
                places.of(variable),
            )
            for name, variable in self.variables.items()
        ]
