"""Following weights and gradients through the operations after a gradient call, to recognise updates.

JAX has no optimizer to hook. An update is the addition at which a weight meets something that was computed
from a gradient, whoever wrote it: Optax, Equinox, Keras or the script.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from gradbridge.plugin import Location, Parameter

_COPIES = "convert_element_type copy device_put reshape squeeze pvary sharding_constraint reshard"
COPIES = frozenset(_COPIES.split())
"""Operations whose result holds the values of their operand."""
CHOICES = ("select_n", "cond")


class Owner(NamedTuple):
    """A parameter, as one gradient call read it."""

    parameter: Parameter
    call: Hashable


class OfGradient(NamedTuple):
    """Marks a value that was computed from gradients."""

    sources: frozenset[Owner] = frozenset()
    """The parameters whose gradient it holds value by value, as opposed to through a norm."""
    factors: tuple[Any, ...] = ()
    """The scalars by which it has been multiplied since it was last added to. They make the learning rate."""
    is_gated: bool = False
    """A condition that is not about the gradient, such as a count of micro-batches, may have zeroed it."""


class Change(NamedTuple):
    """The update of one parameter."""

    owner: Owner
    by: OfGradient
    location: Location | None
    dtype: str
    """Of the weight that is added to, which may be a wider copy of the one that the loss read."""


class OfWeight(NamedTuple):
    """Marks a parameter's values, as they were read or after an update."""

    owner: Owner
    change: Change | None = None
    is_scaled: bool = False


class Gate:
    """Marks a scalar condition that does not depend on a gradient, also once it is a number or an array."""


GATE = Gate()
Mark = OfGradient | OfWeight | Gate | None


def derive(
    op: str,
    operands: Sequence[Any],
    marks: Sequence[Mark],
    result: Any,
    locate: Callable[[], Location | None],
) -> Mark:
    """The mark of one result of the primitive `op`. Operands and result need only a shape and a dtype."""
    size = _size(result)
    weights = [(i, m) for i, m in enumerate(marks) if type(m) is OfWeight and _size(operands[i]) == size]
    gradients = [(i, m) for i, m in enumerate(marks) if type(m) is OfGradient]
    if not weights and not gradients:
        is_condition = op in ("convert_element_type", "broadcast_in_dim") and _is_gate(operands[0], marks[0])
        return GATE if is_condition else None
    is_gated = _gates(op, operands, marks)
    if op in ("add", "sub") and weights and gradients:
        (position, weight), (_, gradient) = weights[0], gradients[0]
        # In `p * (1 - decay) - rate * g` the weight is updated, and in `g + decay * p` the gradient is.
        if position == 0 or not weight.is_scaled:
            change = Change(weight.owner, gradient, locate(), str(operands[position].dtype))
            return OfWeight(weight.owner, change)
    elif weights and (op in CHOICES or not gradients):
        return _weight_after(op, [weight for _, weight in weights], is_gated)
    sources = {
        source
        for index, gradient in gradients
        for source in (gradient.sources if _size(operands[index]) >= size else ())
        if size % (_size(source.parameter) or 1) == 0
    }
    is_gated = is_gated or any(gradient.is_gated for _, gradient in gradients)
    return OfGradient(frozenset(sources), _factors(op, operands, marks), is_gated)


def _weight_after(op: str, weights: Sequence[OfWeight], is_gated: bool) -> Mark:
    """A weight stays one when it is cast or decayed, and a new one also when it is clipped or normalised."""
    if len({weight.owner for weight in weights}) > 1:
        return None
    weight = next((weight for weight in weights if weight.change), weights[0])
    if change := weight.change:
        return (
            weight._replace(change=change._replace(by=change.by._replace(is_gated=True)))
            if is_gated
            else weight
        )
    if op == "mul" and len(weights) == 1:
        return weight._replace(is_scaled=True)
    return weight if op in COPIES or op in CHOICES or (op in ("add", "sub") and len(weights) == 2) else None


def _gates(op: str, operands: Sequence[Any], marks: Sequence[Mark]) -> bool:
    if op == "mul":
        return any(map(_is_gate, operands, marks))
    if op not in CHOICES or not _is_gate(operands[0], marks[0]):
        return False
    return not all(map(is_trained, marks[1:]))


def _is_gate(operand: Any, mark: Mark) -> bool:
    return mark is GATE or (
        mark is None and _size(operand) == 1 and getattr(operand, "dtype", None) == "bool"
    )


def _factors(op: str, operands: Sequence[Any], marks: Sequence[Mark]) -> tuple[Any, ...]:
    if op not in ("mul", "div", "neg") and op not in COPIES and op not in CHOICES:
        return ()
    factors: list[Any] = []
    for operand, mark in zip(operands[:1] if op == "div" else operands, marks, strict=False):
        if type(mark) is OfGradient and _size(operand) >= max(map(_size, operands)):
            if op in CHOICES and mark.factors:
                return mark.factors
            factors += mark.factors
        elif op == "mul" and mark is None and _size(operand) == 1 and not _is_gate(operand, mark):
            factors.append(operand)
    return tuple(factors)


def has_gradient(marks: Iterable[Mark]) -> bool:
    return any(type(mark) is OfGradient for mark in marks)


def is_trained(mark: Mark) -> bool:
    """Whether it is of a gradient, or of a weight that one has changed."""
    return type(mark) is OfGradient or (type(mark) is OfWeight and mark.change is not None)


def _size(value: Any) -> int:
    return int(math.prod(getattr(value, "shape", ())))


def seeds(
    owners: Sequence[Owner], weights: Sequence[Any], gradients: Sequence[Any]
) -> list[tuple[Any, Mark]]:
    """The marks that a gradient call gives. One array may be several parameters, or several gradients."""
    marks: dict[int, tuple[Any, Mark]] = {}
    for owner, weight in zip(owners, weights, strict=False):
        marks[id(weight)] = weight, None if id(weight) in marks else OfWeight(owner)
    for owner, gradient in zip(owners, gradients, strict=False):
        _, earlier = marks.get(id(gradient), (None, OfGradient()))
        if type(earlier) is OfGradient:
            marks[id(gradient)] = gradient, OfGradient(earlier.sources | {owner})
    return list(marks.values())
