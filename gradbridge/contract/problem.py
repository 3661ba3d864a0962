"""The arguments of a call, checked once, and the one way in which a loss is called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from gradbridge.errors import UsageError, describe_type
from gradbridge.evidence.vocabulary import TOTAL
from gradbridge.toolkit.locator import call_user_code

ShapeOf = Callable[[Any], "Sequence[int | None] | None"]


@dataclass(frozen=True)
class Problem:
    """What the user passed. `loss` is a callable, or else a symbolic or already computed value.

    bare: the loss is a closure that takes no arguments.
    rewind: puts Python's and NumPy's generators back as the experiment found them.
    scale: for `differentiate`: the loss scale, which `scaled` applies.
    create_graph: for `differentiate`: the loss and the gradients must be differentiable in turn.
    """

    loss: Any
    params: Any
    args: tuple[Any, ...] = ()
    feed: Mapping[Any, Any] | None = None
    session: Any = None
    has_aux: bool = False
    bare: bool = False
    rewind: Callable[[], None] = lambda: None
    scale: Any = None
    create_graph: bool = False

    @classmethod
    def checked(
        cls,
        loss: Any,
        params: Any,
        args: tuple[Any, ...],
        feed: Mapping[Any, Any] | None = None,
        session: Any = None,
        has_aux: bool = False,
    ) -> Problem:
        """For the core: make one from a user's arguments, or raise `UsageError`."""
        if feed is not None and not isinstance(feed, Mapping):
            raise UsageError(f"feed is a {describe_type(feed)}. Pass a dict from symbolic inputs to values.")
        if args and not callable(loss):
            raise UsageError(
                f"The loss is a {describe_type(loss)}, not a function, so it cannot take the {len(args)} "
                "further argument(s). Pass a function, or give a symbolic loss its inputs with feed=."
            )
        bare = callable(loss) and _is_bare(loss, len(args))
        return cls(loss, _materialised(params), args, feed, session, has_aux, bare)

    def refuse_feed(self, subject: str) -> None:
        """For a loss that is not symbolic. `subject` starts the message, as in "An eager loss"."""
        if self.feed is not None or self.session is not None:
            raise UsageError(
                f"{subject} has no symbolic inputs for feed= or session=. Pass the data as arguments."
            )

    def call(self, params: Any, args: Sequence[Any] | None = None) -> Any:
        """Run the loss on `params`, or return it as it is if it is not a function."""
        if not callable(self.loss):
            return self.loss
        arguments = () if self.bare else (params, *(self.args if args is None else args))
        return call_user_code(self.loss, *arguments)

    def scaled(self, total: Any) -> Any:
        """The value to differentiate: the sum of the terms, times the loss scale if there is one."""
        if self.scale is None:
            return total
        return self.scale(total) if callable(self.scale) else total * self.scale

    def split(self, result: Any, shape_of: ShapeOf) -> tuple[dict[str, Any], Any]:
        """Take a result of `call` apart into its checked terms and its auxiliary value.

        A lone loss is the term "total". `shape_of` gives the shape of one of the framework's values,
        and None for anything else.
        """
        aux = None
        if self.has_aux:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise UsageError(
                    f"With has_aux=True the loss must return (loss, aux), not a {describe_type(result)}."
                )
            result, aux = result
        if not isinstance(result, Mapping):
            _check_scalar("The loss", result, shape_of)
            return {TOTAL: result}, aux
        if not result:
            raise UsageError("The loss is an empty mapping. Return a scalar, or at least one named term.")
        if TOTAL in result and len(result) > 1:
            raise UsageError(
                f"The loss has a term named {TOTAL!r} beside others, but that name is kept for the sum of "
                "the terms. Leave it out, or return it alone."
            )
        for name, term in result.items():
            _check_scalar(f"The loss term {name!r}", term, shape_of)
        return {str(name): term for name, term in result.items()}, aux


def _check_scalar(subject: str, value: Any, shape_of: ShapeOf) -> None:
    shape = shape_of(value)
    if shape is None:
        if isinstance(value, (tuple, list)):
            advice = "Pass has_aux=True if it returns (loss, aux), or return a dict of named terms."
        elif value is None:
            advice = "Return the loss from the function."
        else:
            advice = "Return the framework's own scalar, without converting it to a Python or NumPy number."
        raise UsageError(f"{subject} is a {describe_type(value)}, not a tensor. {advice}")
    if any(size not in (1, None) for size in shape):
        raise UsageError(
            f"{subject} has shape {tuple(shape)}, but must be a scalar. Reduce it with a mean or a sum."
        )


def _is_bare(loss: Callable[..., Any], extra: int) -> bool:
    if type(loss) is FunctionType and loss.__code__.co_argcount == 1 + extra:
        return False
    try:
        signature = inspect.signature(loss)
    except (TypeError, ValueError):
        return False
    if _accepts(signature, 1 + extra):
        return False
    if not extra and _accepts(signature, 0):
        return True
    if hasattr(loss, "__wrapped__"):  # A decorator may supply arguments that the signature still shows.
        return False
    raise UsageError(
        f"The loss takes {signature}, but it is called as loss(params, *args) with {extra} further "
        "argument(s). Make the parameters its first argument, or pass a closure that takes none."
    )


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def _materialised(params: Any) -> Any:
    """Generators can be read only once, and the loss may run several times."""
    if not isinstance(params, (Iterator, ValuesView)):
        return params
    items = list(params)
    if not items and isinstance(params, Iterator):
        raise UsageError(
            f"params is a {describe_type(params)} that yields nothing; it may have been consumed already, "
            "by an optimizer for example. Pass the model itself, or a list of its parameters."
        )
    named = all(isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) for item in items)
    return dict(items) if named and len(dict(items)) == len(items) else items
