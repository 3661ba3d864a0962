"""The patches through which a watch meets the script."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from gradbridge.plugin import Monitor, intercept
from gradbridge_theano.internals import Library
from gradbridge_theano.watching.observer import Observer

_DERIVATIVES = ("jacobian", "hessian", "hessian_vector_product", "Lop", "pullback")


@contextmanager
def hooked(library: Library, monitor: Monitor) -> Iterator[None]:
    observer = Observer(library, monitor)
    with ExitStack() as stack:
        stack.enter_context(library.keeping_traces(all_threads=True))
        for owner, name, around in (
            (library.Function, "__call__", observer.call),
            (library.Function, "copy", observer.copy),
            (library.SharedVariable, "set_value", observer.set_value),
            (library.SharedTensor, "__add__", observer.add),
            (library.SharedTensor, "__sub__", observer.add),
        ):
            stack.enter_context(intercept(owner, name, around, all_threads=True))
        stack.enter_context(_everywhere(library.module.grad, observer.grad))
        stack.enter_context(_everywhere(library.module.function, observer.function))
        for name in _DERIVATIVES:
            if function := getattr(library.module.gradient, name, None):
                stack.enter_context(_everywhere(function, observer.derivative))
        monitor.at_end(observer.calls.first_look)
        monitor.at_end(observer.calls.last_look)
        yield


def _everywhere(function: Any, around: Callable[..., Any]) -> AbstractContextManager[None]:
    original = inspect.unwrap(function)
    home = sys.modules[original.__module__]
    return intercept(home, original.__name__, around, all_threads=True, aliases=True)
