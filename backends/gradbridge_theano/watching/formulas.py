"""Reading an update's expression: which gradient it applies, in which direction and at what rate."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from gradbridge_theano.recognition import is_a, is_numeric
from gradbridge_theano.tracing.operations import core_of
from gradbridge_theano.watching.marks import sources

_LINEAR = ("Mul", "TrueDiv", "Neg", "Cast", "DimShuffle", "Reshape")
_MAX_RATE_SIZE = 64


class Formula(NamedTuple):
    """The shortest way from a new value back to a gradient.

    In `p - rate * m / sqrt(v)` with `m = b * old + (1 - b) * g` it passes through `m`, and the factors are
    `[rate]`: those nearest to the new value, up to the next sum.
    """

    carrier: Any
    """The gradient, or the variable that stores it."""
    names: frozenset[str]
    """The parameters whose gradients are equally near."""
    factors: Sequence[Any]
    is_negated: bool
    is_linear: bool
    """Whether only one sum and constant factors lie on the way."""


def formula_of(new_value: Any, names_of: Callable[[Any], Collection[str] | None]) -> Formula | None:
    readers = {new_value: None}
    level = [new_value]
    while level:
        if carriers := [variable for variable in level if names_of(variable)]:
            path = [carriers[0]]
            while readers[path[-1]] is not None:
                path.append(readers[path[-1]])
            names = frozenset(name for each in carriers for name in names_of(each) or ())
            return _along(path[::-1], names, names_of)
        found = {source: each for each in level for source in sources(each) if source not in readers}
        readers.update(found)
        level = list(found)
    return None


def is_sum_with(new_value: Any, variable: Any) -> bool:
    node = new_value.owner
    return node is not None and is_a(core_of(node.op), "Add", "Sub") and variable in node.inputs


def _along(path: Sequence[Any], names: frozenset[str], names_of: Callable[[Any], object]) -> Formula:
    factors: list[Any] = []
    is_negated = is_complete = False
    others = 0
    for result, argument in pairwise(path):
        core, inputs = core_of(result.owner.op), result.owner.inputs
        is_negated ^= is_a(core, "Neg") or (is_a(core, "Sub") and argument is inputs[1])
        if not is_a(core, *_LINEAR):
            is_complete, others = bool(factors), others + 1
        elif is_a(core, "Mul"):
            settings = [each for each in inputs if each is not argument and _is_setting(each, names_of)]
            factors += [] if is_complete else settings
            others += len(settings) + 1 < len(inputs)
    return Formula(path[-1], names, factors, is_negated, others <= 1)


def _is_setting(variable: Any, names_of: Callable[[Any], object]) -> bool:
    """A single number that a few elementwise ops make without any gradient, as a schedule does."""
    pending = [variable]
    for each in pending:
        is_number = is_numeric(each) and all(getattr(each.type, "broadcastable", [False]))
        if not is_number or names_of(each) or len(pending) > _MAX_RATE_SIZE:
            return False
        if each.owner is not None:
            if not is_a(each.owner.op, "Elemwise", "DimShuffle", "IfElse"):
                return False
            pending += each.owner.inputs
    return True
