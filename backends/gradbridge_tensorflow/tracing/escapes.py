"""The ways in which an eager tensor's value reaches Python, NumPy or another library.

NumPy reads a tensor through the buffer protocol, which Python cannot intercept. So its constructors are
intercepted instead, and tensors are given the two protocols that its functions and ufuncs look for.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from gradbridge.plugin import Nudge, intercept
from gradbridge_tensorflow import internals
from gradbridge_tensorflow.internals import patches

_CONSTRUCTORS = ("array", "asarray", "asanyarray", "ascontiguousarray")
_SHAPE_ONLY = {"shape", "ndim", "size", "result_type", "zeros_like", "ones_like", "empty_like", "full_like"}
_FOR_DISPLAY = {"value_text", "_numpy_text", "numpy_text", "__format__", "__repr__", "__str__"}
_LABELS = {"numpy": ".numpy()", "__array__": "numpy.asarray", "__index__": "int()"}
_MAX_NESTING = 3


class Listener(Protocol):
    """The recorder, as far as an escape concerns it."""

    nudge: Nudge | None

    @property
    def paused(self) -> bool: ...

    def pausing(self) -> AbstractContextManager[None]: ...

    def escape(self, tensor: Any, label: str, value: Any) -> Any: ...


_recorders: dict[int, list[Listener]] = {}


@contextmanager
def through_numpy(recorder: Listener) -> Iterator[None]:
    thread = threading.get_ident()
    with ExitStack() as stack:
        stack.callback(_leave, thread, recorder)
        _recorders.setdefault(thread, []).append(recorder)
        for name in _CONSTRUCTORS:
            stack.enter_context(intercept(np, name, partial(_construct, recorder, f"numpy.{name}")))
        stack.enter_context(patches.tensor_protocol("__array_function__", _array_function))
        stack.enter_context(patches.tensor_protocol("__array_wrap__", _array_wrap))
        yield


def _leave(thread: int, recorder: Listener) -> None:
    others = [other for other in _recorders.pop(thread, ()) if other is not recorder]
    if others:
        _recorders[thread] = others


def _current() -> Listener | None:
    recorders = _recorders.get(threading.get_ident())
    return recorders[-1] if recorders and not recorders[-1].paused else None


def to_host(recorder: Listener, original: Callable[[Any], Any], tensor: Any) -> Any:
    value = original(tensor)
    if (
        recorder.paused
        or not isinstance(value, (np.ndarray, np.number, np.bool_))
        or value.dtype.kind in "OSUV"
    ):
        return value
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name in ("patched", "hook", "_noted", "to_host"):
        frame = frame.f_back
    caller = frame.f_code.co_name
    if caller in _FOR_DISPLAY:
        return value
    return recorder.escape(tensor, _LABELS.get(caller) or f"{caller.strip('_')}()", value)


def to_dlpack(recorder: Listener, original: Callable[[Any], Any], tensor: Any) -> Any:
    exported = _escaped(recorder, "to_dlpack", tensor)
    with recorder.pausing():
        return original(tensor if exported is tensor else tf.constant(exported))


def _escaped(recorder: Listener, label: str, value: Any, depth: int = 0) -> Any:
    """Note each tensor in an argument. One that is nudged comes back as an array, and the rest as it is."""
    if isinstance(value, internals.EagerTensor):
        if not (
            value.dtype.is_floating or value.dtype.is_complex or value.dtype.is_integer or value.dtype.is_bool
        ):
            return value
        host = internals.host_values(value) if recorder.nudge else None
        changed = recorder.escape(value, label, host)
        return value if changed is host else changed
    # A long list of numbers is not searched.
    if (
        type(value) in (list, tuple)
        and value
        and depth < _MAX_NESTING
        and not isinstance(value[-1], (int, str))
    ):
        members = [_escaped(recorder, label, member, depth + 1) for member in value]
        if any(new is not old for new, old in zip(members, value, strict=True)):
            return type(value)(members)
    return value


def _construct(
    recorder: Listener, label: str, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if recorder.paused or not args:
        return original(*args, **kwargs)
    source = _escaped(recorder, label, args[0])
    with recorder.pausing():
        return original(source, *args[1:], **kwargs)


def _array_function(tensor: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not all(issubclass(kind, (internals.EagerTensor, np.ndarray)) for kind in types):
        return NotImplemented
    implementation, recorder = getattr(function, "_implementation", function), _current()
    if recorder is None or function.__name__ in _SHAPE_ONLY:
        return implementation(*args, **kwargs)
    label = f"numpy.{function.__name__}"
    args = [_escaped(recorder, label, argument) for argument in args]
    kwargs = {key: _escaped(recorder, label, argument) for key, argument in kwargs.items()}
    with recorder.pausing():
        return implementation(*args, **kwargs)


def _array_wrap(tensor: Any, array: Any, context: Any = None, return_scalar: bool | None = None) -> Any:
    """A ufunc hands over its result, which then stands for the tensors that it read."""
    result = array[()] if return_scalar or (return_scalar is None and not array.ndim) else array
    if recorder := _current():
        label = f"numpy.{context[0].__name__}" if context else "a NumPy function"
        for argument in context[1] if context else (tensor,):
            if isinstance(argument, internals.EagerTensor):
                result = recorder.escape(argument, label, result)
    return result
