"""`NamedGradients`: the result of `value_and_grad`, which remembers its parameters through a tree map."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from gradbridge.contract.backend import Differentiation
from gradbridge.errors import UsageError
from gradbridge.gradients.dense import Pair


class NamedGradients(dict[str, Any]):
    """Dense gradients by parameter name. Frozen parameters are left out."""

    def __init__(
        self, gradients: Iterable[tuple[str, Any]] = (), source: Differentiation | None = None
    ) -> None:
        self._source = source = source and replace(source, value=None, aux=None, gradients={}, structure=None)
        if source and source.is_rebuilt_from_keys:
            gradients = [(_Name.of(name, source), gradient) for name, gradient in gradients]
        super().__init__(gradients)

    def pairs(self) -> list[tuple[Any, Any]]:
        """(gradient, variable) for each parameter that has a gradient."""
        variables = self._known_source().variables
        return [Pair(gradient, variables[name]) for name, gradient in self.items() if gradient is not None]

    def tree(self) -> Any:
        """The gradients in the structure of `params`, for optimizers that work on trees."""
        restructure = self._known_source().restructure
        assert restructure is not None
        return restructure(self)

    def layout(self) -> Layout:
        """For backends: all but the gradients themselves, to register this class as a node of trees."""
        source = self._source or next((name.source for name in self if isinstance(name, _Name)), None)
        return Layout(tuple(map(str, self)), source)

    def _known_source(self) -> Differentiation:
        if (source := self.layout().source) is None:
            raise UsageError(
                "These gradients no longer know their parameters. Write the new values into the result of "
                "value_and_grad, as in grads.update(values)."
            )
        return source


@dataclass(frozen=True)
class Layout:
    names: tuple[str, ...]
    source: Differentiation | None = field(compare=False)

    def holding(self, gradients: Iterable[Any]) -> NamedGradients:
        return NamedGradients(zip(self.names, gradients, strict=True), self.source)


class _Name(str):
    """A key that knows the parameters. Some tree maps carry nothing but a dict's type and its keys over."""

    source: Differentiation

    @classmethod
    def of(cls, name: str, source: Differentiation) -> _Name:
        key = cls(name)
        key.source = source
        return key

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
