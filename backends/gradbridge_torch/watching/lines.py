"""Lines for the autograd graph of an untraced step, lent by the steps that were traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from gradbridge.plugin import Location, site_of
from gradbridge_torch import internals
from gradbridge_torch.tracing.history import ADDS_NUMBER, functions_behind, leaf_of

Place = tuple[str, Location | None]
"""An operation and its line."""
_MAX_PLACES = 200_000


class Lines:
    """A node is known by its operation and by all that lies behind it, down to the parameters.

    So a shorter sequence or a new loss term leaves the other nodes their lines. Two nodes that are alike in
    this, and come from different lines, get none.
    """

    def __init__(self) -> None:
        self._places: dict[int, Place | None] = {}
        self._outlines: set[int] = set()
        self._adds_number: dict[int, bool] = {}
        self.may_read_values = True
        """False if reading what autograd has saved might run a checkpoint or another hook of the script."""

    def learn(self, functions: Mapping[Any, int | None], place: Callable[[int], Place]) -> None:
        """`functions` has each autograd node of a traced step, with the node of the call that made it."""
        outline = hash(tuple(map(_kind, functions)))
        if outline in self._outlines or len(self._places) > _MAX_PLACES:
            return
        self._outlines.add(outline)
        for function, key in _keys(functions).items():
            if (node := functions[function]) is not None and function.next_functions:
                new = place(node)
                old = self._places.setdefault(key, new)
                if old and site_of(old[1]) != site_of(new[1]):
                    self._places[key] = None
                self._adds_number[key] = self._adds_number.get(key, True) and ADDS_NUMBER in function.metadata

    def behind(self, roots: Sequence[Any]) -> dict[Any, Place]:
        keys = _keys(functions_behind(root.grad_fn for root in roots))
        return {function: place for function, key in keys.items() if (place := self._places.get(key))}

    def sums_with_numbers(self, root: Any) -> set[Any]:
        keys = _keys(functions_behind([root.grad_fn]))
        return {function for function, key in keys.items() if self._adds_number.get(key)}


def _keys(functions: Iterable[Any]) -> dict[Any, int]:
    keys: dict[Any, int] = {}
    for function in sorted(functions, key=lambda f: internals.sequence_number(f) if f.next_functions else -1):
        inputs = [(keys.get(earlier), output) for earlier, output in function.next_functions]
        keys[function] = hash((_kind(function), *inputs))
    return keys


def _kind(function: Any) -> tuple[type, int]:
    """Networks of one architecture differ only in their parameters."""
    leaf = leaf_of(function)
    return type(function), id(leaf) if isinstance(leaf, torch.nn.Parameter) else 0
