"""Checking and summing what a loss gives, and the values that it is fed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from gradbridge import UsageError
from gradbridge.plugin import (
    Problem,
    describe_error,
    describe_type,
)
from gradbridge_theano.internals import Library
from gradbridge_theano.parameters import Values, shape_of
from gradbridge_theano.recognition import (
    is_a,
    is_free,
    is_numeric,
    is_shared,
    library_of,
)
from gradbridge_theano.tracing.places import Places

_NAMES_SHOWN = 8


def terms_of(library: Library, problem: Problem) -> tuple[dict[str, Any], Any]:
    """Call the loss if it is a function, and return its terms and its auxiliary value."""
    if is_a(problem.loss, "Function"):
        raise UsageError(
            "The loss is a compiled function, whose graph is gone. Pass the symbolic cost that it was "
            "compiled from, with its inputs in feed=."
        )

    def shape(term: Any) -> tuple[int | None, ...] | None:
        if library_of(term) != library.name or not is_numeric(term):
            return None
        if None in (sizes := shape_of(term, {})):
            raise UsageError(
                f"The loss has {len(sizes)} dimension(s), but must be a scalar. Take its mean or its sum."
            )
        return sizes

    return problem.split(problem.call(problem.params), shape)


def total_of(terms: Iterable[Any]) -> Any:
    first, *others = (term.sum() if term.type.ndim else term for term in terms)
    return sum(others, first)


def has_data(problem: Problem, graph_leaves: Sequence[Any]) -> bool:
    """A feed asks for numbers, and so does a function that was given all its data as arguments."""
    return problem.feed is not None or (callable(problem.loss) and not any(map(is_free, graph_leaves)))


def fed_values(
    library: Library, feed: Values | None, inputs: Sequence[Any], required: Sequence[Any]
) -> Values:
    """The feed by variable, converted to the variables' types. A key may also be the name of an input."""
    values = {}
    for key, value in (feed or {}).items():
        for variable in _variables_for(library, key, inputs):
            values[variable] = converted(variable, value)
    if missing := [variable for variable in required if variable not in values]:
        listed = ", ".join(_describe(library, variable) for variable in missing[:_NAMES_SHOWN])
        more = f" and {len(missing) - _NAMES_SHOWN} more" if len(missing) > _NAMES_SHOWN else ""
        raise UsageError(
            f"The loss needs a value for {listed}{more}. Add it to feed=, or leave feed out to get the "
            "structure alone."
        )
    return values


def converted(variable: Any, value: Any) -> Any:
    try:
        return variable.type.filter(value, allow_downcast=True)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UsageError(
            f"feed gives {variable} a {describe_type(value)} that does not fit its type, {variable.type}. "
            f"Pass numbers of that kind and shape ({describe_error(error)})."
        ) from None


def _variables_for(library: Library, key: Any, inputs: Sequence[Any]) -> list[Any]:
    if isinstance(key, str):
        found = [
            variable
            for variable in inputs
            if variable.name == key and (is_free(variable) or is_shared(variable))
        ]
        found = list(dict.fromkeys(filter(is_free, found))) or list(dict.fromkeys(found))
        if len(found) > 1:
            raise UsageError(f"{len(found)} inputs are named {key!r}. Use the variables as the keys of feed.")
        return found
    if library_of(key) != library.name:
        raise UsageError(f"feed has a {describe_type(key)} as a key. Use symbolic inputs, or their names.")
    if key.owner is not None:
        raise UsageError(
            f"feed gives a value to {key}, which is computed. Feed the inputs behind it instead."
        )
    return [key]


def _describe(library: Library, variable: Any) -> str:
    place = Places(library).of(variable)
    made = f", made at {place}" if place else ""
    return f"{repr(variable.name) if variable.name else 'an unnamed input'} ({variable.type}{made})"
