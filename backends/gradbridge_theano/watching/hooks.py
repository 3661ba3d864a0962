"""The patches through which a watch meets the script."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradbridge.plugin import Monitor, intercept
from gradbridge.toolkit.hooks import as_from_caller, guarded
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
            stack.enter_context(intercept(owner, name, guarded(around, monitor.guard), all_threads=True))
        gradient = library.module.gradient
        for owner, name, around in (
            (library.module, "grad", observer.grad),
            (library.module, "function", observer.function),
            *((gradient, name, observer.derivative) for name in _DERIVATIVES if hasattr(gradient, name)),
        ):
            hook = as_from_caller(guarded(around, monitor.guard))
            stack.enter_context(intercept(owner, name, hook, all_threads=True, aliases=True))
        monitor.at_end(observer.calls.observe_start)
        monitor.at_end(observer.calls.observe_end)
        yield
