"""The contract for hand-written gradient rules: a backend finds and calls them, and the core judges them."""

from __future__ import annotations

import inspect
import linecache
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from gradbridge.evidence.location import Location
from gradbridge.toolkit.locator import Locator


class CustomRule(NamedTuple):
    """One use of a rule that the user wrote. Uses with the same name and location are of one rule.

    location: its backward function.
    inputs: the names of the inputs that pass a gradient on to a parameter. Only these are judged.
    """

    name: str
    location: Location | None
    applied: Location | None
    inputs: tuple[str, ...]


def users_definition(function: Any, locator: Locator) -> Location | None:
    """The `def` or `lambda` line of a function, if the user wrote it."""
    function = inspect.unwrap(function)
    while isinstance(function, partial):
        function = inspect.unwrap(function.func)
    code = getattr(function, "__code__", None)
    if code is None or not locator.is_user_file(code.co_filename):
        return None
    return below_decorators(Location(code.co_filename, code.co_firstlineno, code.co_name))


def below_decorators(start: Location) -> Location:
    """Python has a function begin at its first decorator."""
    lines = [line.lstrip() for line in linecache.getlines(start.file)[start.line - 1 :]]
    if not lines or not lines[0].startswith("@"):
        return start
    return start._replace(line=start.line + next((n for n, s in enumerate(lines) if s.startswith("def ")), 0))


class UnverifiableError(Exception):
    """No verdict is possible. The message completes "... could not be verified: "."""

    @classmethod
    def half_precision(cls) -> UnverifiableError:
        return cls("it works in half precision, which could not be widened")


class Application(ABC):
    """A rule with the inputs that it got, ready to be called alone on NumPy arrays.

    Both methods compute as precisely as the arrays that they are given, and widen the rule's other inputs to
    match. They may raise if the rule does not allow that. A complex gradient is dL/dRe + i dL/dIm.

    values: one array for each of `CustomRule.inputs`. Those of half precision come as float32. If getting
        them runs the user's code, make this a property: it is first read inside `isolated`.
    is_half: whether any input had half precision.
    holders: the rule's functions, its class and its plain arguments. Python state in their reach is restored.
    """

    values: Sequence[Any]
    is_half: bool = False
    holders: Sequence[object] = ()

    @abstractmethod
    def forward(self, values: Sequence[Any]) -> Sequence[Any]:
        """The results that can carry a gradient."""

    @abstractmethod
    def backward(self, values: Sequence[Any], upstream: Sequence[Any]) -> Sequence[Any | None]:
        """What the rule gives each input, for one upstream gradient for each result of `forward`."""

    def isolated(self) -> AbstractContextManager[object]:
        """Surrounds all calls, and has matrix products keep the full precision of their operands.

        On exit the framework's own state, random or not, is as it was.
        """
        return nullcontext()


class Verifier(ABC):
    """Takes the rules that a loss passes through. It runs them, if at all, when the step has ended.

    enabled: whether the user allows rules to be run again. If not, they are only counted.
    """

    enabled: bool

    @abstractmethod
    def wants(self, rule: CustomRule) -> bool:
        """Whether to keep the inputs of this use, and to offer it once a gradient arrives."""

    @abstractmethod
    def offer(self, rule: CustomRule, application: Callable[[], Application] | None = None) -> None:
        """The loss passes through this use. `application` is called only if `enabled`."""

    @abstractmethod
    def rerunning(self, holders: Sequence[object]) -> AbstractContextManager[object]:
        """Surrounds any other work that runs the user's rules again. See `Application.holders`."""

    @abstractmethod
    def overlooked(self, sentence: str) -> None:
        """Have the summary say where rules could not be looked for."""
