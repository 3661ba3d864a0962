"""The patches through which a watch meets the script."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradbridge.plugin import Monitor, intercept
from gradbridge_keras.definitions import placed_definitions
from gradbridge_torch import internals
from gradbridge_torch.tracing.places import LOCATOR
from gradbridge_torch.tracing.values import tensors_in
from gradbridge_torch.watching.session import Session
from gradbridge_torch.watching.step import Call

Original = Callable[..., Any]
_sessions: WeakKeyDictionary[Monitor, Session] = WeakKeyDictionary()


def _method_call(
    self: Any, gradient: Any = None, retain_graph: Any = None, create_graph: Any = False, inputs: Any = None
) -> Call:
    return Call([self], _listed(inputs), stores=True)


def _backward_call(tensors: Any, *others: Any, inputs: Any = None, **options: Any) -> Call:
    return Call(tensors_in([tensors]), _listed(others[4] if len(others) > 4 else inputs), stores=True)


def _grad_call(outputs: Any, inputs: Any, *others: Any, **options: Any) -> Call:
    return Call(tensors_in([outputs]), _listed(inputs), stores=False)


def _listed(inputs: Any) -> list[Any] | None:
    if inputs is None:
        return None
    return tensors_in([list(inputs.values()) if isinstance(inputs, Mapping) else inputs])


def _around(
    session: Session, read: Callable[..., Call], original: Original, /, *args: Any, **kwargs: Any
) -> Any:
    if not session.is_listening:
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
    return session.gradient_call(call, partial(original, *args, **kwargs))


@contextmanager
def watched(monitor: Monitor) -> Iterator[None]:
    session = _sessions[monitor] = Session(monitor)
    script = sys.modules["__main__"]
    with ExitStack() as stack:
        stack.callback(_sessions.pop, monitor)
        stack.enter_context(intercept(torch.Tensor, "backward", partial(_around, session, _method_call)))
        for name, read in (("backward", _backward_call), ("grad", _grad_call)):
            # A notebook may have imported the function by name before the watch began.
            aliases = [key for key, value in vars(script).items() if value is getattr(torch.autograd, name)]
            for owner, attribute in [(torch.autograd, name), *((script, alias) for alias in aliases)]:
                stack.enter_context(intercept(owner, attribute, partial(_around, session, read)))
        stack.enter_context(register_optimizer_step_post_hook(session.optimizer_stepped))
        internals.hide_from_compiler(torch.Tensor.backward)
        internals.hide_from_compiler(Session.optimizer_stepped)
        stack.callback(session.stop_tracing)
        session.follow_schedule()
        yield


def keras_watched() -> AbstractContextManager[object]:
    return placed_definitions("torch", LOCATOR)


@contextmanager
def compiler_watched(monitor: Monitor) -> Iterator[None]:
    """Take the trace off while compiled code runs, so that it compiles to what it would alone."""
    outermost: FrameType | None = None

    def switch(original: Original, callback: Any) -> Any:
        nonlocal outermost
        session = _sessions.get(monitor)
        if session is not None and not monitor.paused:
            with monitor.guard():
                caller = internals.compiled_call_frame()
                if outermost is None and caller is not None and callback is not None:
                    outermost, session.in_compiled_code = caller, True
                    if session.tracer:
                        session.tracer.leave_to_compiler()
                elif outermost is not None and caller is outermost:
                    outermost, session.in_compiled_code = None, False
                    session.follow_schedule()
        return original(callback)

    with internals.intercept_compiler_switch(switch):
        yield
