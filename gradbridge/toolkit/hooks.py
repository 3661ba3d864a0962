"""Wrappers that keep a hook, as `intercept` takes it, from changing the call that it surrounds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from gradbridge.toolkit.frames import call_from
from gradbridge.toolkit.patching import Around

Original = Callable[..., Any]
Guard = Callable[[], AbstractContextManager[object]]
"""Gives a block that takes the exceptions of a hook, as `Monitor.guard` does."""


def guarded(around: Around, guard: Guard, *, lists: bool = False) -> Around:
    """A hook whose own exceptions go to `guard`, while the script's call is made once and ends as it would.

    `around` may run the script's code only through `original`. With `lists`, arguments that are iterators
    reach it as lists, so that it cannot use them up.
    """

    def hook(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if lists:
            args = tuple(map(_listed, args))
            kwargs = {name: _listed(value) for name, value in kwargs.items()}
        results: list[Any] = []
        errors: list[BaseException] = []
        try:
            try:
                return around(partial(_noted, original, results, errors), *args, **kwargs)
            except Exception as error:
                if errors and error is errors[-1]:
                    raise
                with guard():
                    raise
            if errors:
                raise errors[-1]
            return results[-1] if results else original(*args, **kwargs)
        finally:
            errors.clear()  # An exception refers back to this frame, and would keep its tensors alive.

    return hook


def _noted(
    original: Original, results: list[Any], errors: list[BaseException], /, *args: Any, **kwargs: Any
) -> Any:
    errors.clear()
    try:
        results.append(original(*args, **kwargs))
    except BaseException as error:
        errors.append(error)
        raise
    return results[-1]


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def as_from_caller(around: Around) -> Around:
    """A hook whose `original` runs under `call_from`, so that its warnings name the script's line."""
    return lambda original, /, *args, **kwargs: around(partial(_from_caller, original), *args, **kwargs)


def _from_caller(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    return call_from(sys._getframe(), original, args, kwargs)
