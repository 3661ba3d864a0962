"""Keeping gradbridge's own frames out of the script's tracebacks and warnings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from gradbridge.debug import is_debugging, is_own_module

_STAND_IN = (lambda _stands_in, args, kwargs: _stands_in(*args, **kwargs)).__code__
_detours: set[CodeType] = set()


def hide_frames(error: BaseException, detour: CodeType | None = None) -> None:
    """Take the frames of gradbridge and its backends out of a traceback. A bare `raise` adds none again.

    `detour` is the code by which a framework's function hands its call to a hook. From now on it is left out
    too, with the frame that called it.
    """
    if detour is not None:
        _detours.add(detour)
    if is_debugging():
        return
    kept: list[TracebackType] = []
    step = error.__traceback__
    while step is not None:
        if step.tb_frame.f_code in _detours and step.tb_next is not None:
            del kept[-1:]
        elif not _is_ours(step.tb_frame):
            kept.append(step)
        step = step.tb_next
    head = None
    for step in reversed(kept):
        step.tb_next, head = head, step
    error.__traceback__ = head


def call_from(
    frame: FrameType | None,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    depth: int = 4,
) -> Any:
    """Call a function under stand-ins for `frame` and its callers, `depth` in all, less gradbridge's own.

    A warning takes its line, its filter and its "only once" from the frame that its `stacklevel` points at.
    A stand-in has the file, line and globals of the real frame, so all three stay as they are in a plain run.
    """
    while frame is not None and depth:
        # An earlier stand-in counts: it stands for the frame that a plain run has in its place.
        if not (is_own_module(frame.f_globals.get("__name__")) or _is_router(frame.f_code)):
            stand_in = FunctionType(_stand_in_for(frame), frame.f_globals)
            function, args, kwargs = stand_in, (function, args, kwargs), {}
            depth -= 1
        frame = frame.f_back
    return function(*args, **kwargs)


def is_stand_in(frame: FrameType) -> bool:
    """Whether `call_from` or `intercept` made this frame, which bears the file and globals of a real one."""
    code = frame.f_code
    return (code.co_argcount == 3 and code.co_varnames == _STAND_IN.co_varnames) or _is_router(code)


def _is_router(code: CodeType) -> bool:
    return not code.co_argcount and code.co_varnames[:1] == ("_routed",)


def _is_ours(frame: FrameType) -> bool:
    return is_own_module(frame.f_globals.get("__name__")) or is_stand_in(frame)


_MAX_STAND_INS = 2**14
_stand_ins: dict[tuple[int, int], tuple[CodeType, CodeType]] = {}
"""By instruction. The real code is kept, so that no other takes its identity."""


def _stand_in_for(frame: FrameType) -> CodeType:
    code, instruction = frame.f_code, frame.f_lasti
    found = _stand_ins.get((id(code), instruction))
    if found is None:
        if len(_stand_ins) >= _MAX_STAND_INS:
            _stand_ins.clear()
        line = frame.f_lineno or code.co_firstlineno
        stand_in = _STAND_IN.replace(co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=line)
        found = _stand_ins[id(code), instruction] = stand_in, code
    return found[0]
