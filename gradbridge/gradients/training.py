"""`value_and_grad`: one training call for every framework."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from gradbridge.analysis.excuses import Excuses
from gradbridge.contract.backend import Backend, Differentiation
from gradbridge.contract.problem import Problem
from gradbridge.contract.registry import registry
from gradbridge.diagnosis.examination import examine, links
from gradbridge.errors import GradientError, UsageError
from gradbridge.evidence.vocabulary import TOTAL
from gradbridge.gradients.dense import DEFAULT_MAX_BYTES, densify
from gradbridge.toolkit.nesting import leaves

_MAX_REMEMBERED = 256
_cut_suspects: dict[object, frozenset[str]] = {}


class NamedGradients(dict[str, Any]):
    """Dense gradients by parameter name. Frozen parameters are left out."""

    def __init__(
        self, gradients: Iterable[tuple[str, Any]] = (), source: Differentiation | None = None
    ) -> None:
        super().__init__(gradients)
        self._variables = source.variables if source else {}
        self.restructure = source.restructure if source else None
        """For backends: the function behind `tree`."""

    def pairs(self) -> list[tuple[Any, Any]]:
        """(gradient, variable) for each parameter that has a gradient."""
        return [(gradient, self._variables[name]) for name, gradient in self.items() if gradient is not None]

    def tree(self) -> Any:
        """The gradients in the structure of `params`, for optimizers that work on trees."""
        if self.restructure is None:
            raise UsageError("This framework's optimizers do not take a tree of gradients. Use pairs().")
        return self.restructure(self)


def value_and_grad(
    loss: Any,
    params: Any,
    *args: Any,
    missing: Literal["raise", "zeros", "none"] = "raise",
    feed: Mapping[Any, Any] | None = None,
    has_aux: bool = False,
    backend: str | None = None,
    session: Any = None,
    max_bytes: int | None = DEFAULT_MAX_BYTES,
) -> tuple[Any, NamedGradients]:
    """Return the loss and its dense gradients by parameter name. With `has_aux`, ((loss, aux), gradients).

    The forward pass updates the model's state once, as in any training step. Where the loss does not reach
    a trainable parameter, `missing` chooses between zeros, None and a `GradientError` with the diagnosis.
    """
    if missing not in ("raise", "zeros", "none"):
        raise UsageError(f"missing={missing!r} is not known. Pass 'raise', 'zeros' or 'none'.")
    problem = Problem.checked(loss, params, args, feed, session, has_aux)
    chosen = registry().choose(problem, backend)
    result = chosen.differentiate(problem)
    absent = {name for name, gradient in result.gradients.items() if gradient is None}
    if result.suspects and missing != "zeros":
        absent |= _confirmed_cuts(chosen, problem, result, will_raise=missing == "raise")
    if not result.gradients or (absent and missing == "raise"):
        raise GradientError(examine(chosen, problem, Excuses())[0])
    gradients = {name: None if name in absent else gradient for name, gradient in result.gradients.items()}
    dense = densify(
        gradients,
        dict(result.variables),
        missing="zeros" if missing == "zeros" else "none",
        max_bytes=max_bytes,
    )
    return (result.value, result.aux) if has_aux else result.value, NamedGradients(dense.items(), result)


def _confirmed_cuts(
    backend: Backend, problem: Problem, result: Differentiation, will_raise: bool
) -> frozenset[str]:
    """Those all-zero gradients that have no path. A dead unit then costs one trace, not one a step."""
    suspects = frozenset(result.suspects)
    # A variable stands for its model, except in a tree, whose leaves are new on each step.
    model = None if result.restructure else _Identity(result.variables[min(suspects)])
    key = (_program_of(problem), model, suspects)
    if key not in _cut_suspects or (will_raise and _cut_suspects[key]):
        row = links(backend, problem)[TOTAL]
        if len(_cut_suspects) >= _MAX_REMEMBERED:
            _cut_suspects.clear()
        _cut_suspects[key] = frozenset(name for name in suspects if row[name].status != "ok")
    return _cut_suspects[key]


def _program_of(problem: Problem) -> object:
    """Equal for calls that differ only in data. A lambda in a training loop is a new object on each step."""
    if not callable(problem.loss):
        return tuple((name, _Identity(term)) for name, term in leaves(problem.loss))
    bound = partial(problem.loss)  # This flattens a loss that is a partial itself.
    loss = inspect.unwrap(bound.func)
    settings = [*problem.args, *bound.args, *bound.keywords.values()]
    settings += getattr(loss, "__defaults__", None) or ()
    for cell in getattr(loss, "__closure__", None) or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            settings.append(cell.cell_contents)
    switches = (v if isinstance(v, (bool, str)) else _code_of(v) if callable(v) else None for v in settings)
    return _code_of(loss), type(problem.params), *switches


def _code_of(function: Any) -> object:
    return getattr(function, "__code__", None) or _Identity(function)


class _Identity:
    """Equal for one living object. Its `id` alone would pass to another once it is freed."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        try:
            self._value: Callable[[], Any] = weakref.ref(value)
        except TypeError:
            self._value = lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        value = self._value()
        return isinstance(other, _Identity) and value is not None and value is other._value()
