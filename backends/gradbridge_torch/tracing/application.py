"""Routing `Function.apply`, which scripts bind to a name, and which recent releases have written in C++."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ClassMethodDescriptorType
from typing import Any

import torch
from torch.autograd import Function

from gradbridge.plugin import call_from
from gradbridge_torch.internals import routing

_OWN = vars(Function)["apply"]
_lock = threading.Lock()
_users = 0


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the builtin. A script may keep it, so the compiler must be able to read it."""
    if torch.compiler.is_dynamo_compiling():
        return function.apply(*args, **kwargs)
    return call_from(sys._getframe(), _OWN, (function, *args), kwargs)


_STAND_IN: Any = classmethod(apply)


@contextmanager
def routed(around: Callable[..., Any]) -> Iterator[None]:
    """Only a function in Python can be routed under every name that it is bound to."""
    try:
        _count_user(1)
        with routing.route(Function, "apply", around):
            yield
    finally:
        _count_user(-1)


def _count_user(change: int) -> None:
    global _users
    with _lock:
        _users += change
        # What a library has put there stays.
        if isinstance(_OWN, ClassMethodDescriptorType) and vars(Function)["apply"] in (_OWN, _STAND_IN):
            Function.apply = _STAND_IN if _users else _OWN
