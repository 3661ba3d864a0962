"""The patches through which a watch meets the script."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradbridge.plugin import Monitor, call_from, intercept
from gradbridge_keras.places import placed_definitions
from gradbridge_torch import internals
from gradbridge_torch.tracing.places import LOCATOR
from gradbridge_torch.tracing.uncompiled import run_eagerly
from gradbridge_torch.watching import calls
from gradbridge_torch.watching.observer import Observer

Original = Callable[..., Any]
_observers: WeakKeyDictionary[Monitor, Observer] = WeakKeyDictionary()


def _around(
    observer: Observer,
    read: Callable[..., calls.GradientCall],
    original: Original,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    original = partial(_call_as_script, original)
    if not observer.is_listening:
        return original(*args, **kwargs)
    # A generator of parameters can be read only once.
    args = tuple(tuple(value) if isinstance(value, Iterator) else value for value in args)
    kwargs = {key: tuple(value) if isinstance(value, Iterator) else value for key, value in kwargs.items()}
    try:
        call = read(*args, **kwargs)
    except TypeError:
        call = None  # PyTorch's own message about wrong arguments is the one to show.
    if call is None or not call.roots:
        return original(*args, **kwargs)
    return observer.gradient_call(call, partial(original, *args, **kwargs))


def _call_as_script(function: Original, /, *args: Any, **kwargs: Any) -> Any:
    return call_from(sys._getframe(), function, args, kwargs)


@contextmanager
def watched(monitor: Monitor) -> Iterator[None]:
    observer = _observers[monitor] = Observer(monitor)
    script = sys.modules["__main__"]
    with ExitStack() as stack:
        stack.callback(_observers.pop, monitor)
        stack.callback(internals.reload_compiler_rules)
        around = internals.beyond_compiler(partial(_around, observer, calls.method_call))
        stack.enter_context(intercept(torch.Tensor, "backward", around, all_threads=True))
        for name, read in (("backward", calls.backward_call), ("grad", calls.grad_call)):
            # A notebook may have imported the function by name before the watch began.
            aliases = [key for key, value in vars(script).items() if value is getattr(torch.autograd, name)]
            around = internals.beyond_compiler(partial(_around, observer, read))
            for owner, attribute in [(torch.autograd, name), *((script, alias) for alias in aliases)]:
                stack.enter_context(internals.intercept_builtin(owner, attribute, around, all_threads=True))
        stack.enter_context(register_optimizer_step_post_hook(observer.optimizer_stepped))
        internals.hide_from_compiler(torch.Tensor.backward)
        internals.hide_from_compiler(Observer.optimizer_stepped)
        stack.callback(observer.close)
        if monitor.eager:
            stack.enter_context(run_eagerly(observer.untraced))
        observer.follow_schedule()
        yield


def keras_watched() -> AbstractContextManager[object]:
    return placed_definitions("torch", LOCATOR)


@contextmanager
def compiler_watched(monitor: Monitor) -> Iterator[None]:
    """Take the trace off while compiled code runs, so that it compiles to what it would alone."""
    observer = _observers.get(monitor)
    if observer is None:  # The compiler is imported only after PyTorch, whose hooks have failed then.
        yield
        return

    def switch(original: Original, callback: Any) -> Any:
        earlier = internals.switch_compiler(None)
        if not monitor.paused:
            with monitor.guard():
                if caller := internals.compiled_call_frame():
                    observer.compiler_switched(caller, callback is not None)
        original(callback)
        return earlier

    def capture(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        with observer.untraced():
            return original(*args, **kwargs)

    internals.hide_from_compiler(switch)
    with observer.untraced():
        internals.reload_compiler_rules()
    with internals.intercept_compiler_switch(switch), internals.intercept_graph_capture(capture):
        yield
