"""The stack that the library stores in each new variable, and prints in its errors."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import FrameType, MappingProxyType
from typing import Any

from gradbridge.plugin import Frame, Location, Locator, is_stand_in
from gradbridge_theano.recognition import is_a

_MAX_REBUILT = 24
_rewriting = threading.local()


class LocatedStack(list[Any]):
    """The frames that a plain run stores, with the user's line even if that lies beyond them."""

    location: Location | None = None
    replaced: Mapping[type, Location | None] = MappingProxyType({})
    """If a rewrite made the variable, the lines of the ops that it may stand for."""

    def location_of(self, variable: Any) -> Location | None:
        return (variable.owner and self.replaced.get(_kind_of(variable.owner))) or self.location

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # A saved model must load where gradbridge is not installed.


def rewrite_node(
    original: Callable[..., Any], rewriter: Any, graph: Any, node: Any, *args: Any, **options: Any
) -> Any:
    """In place of `process_node`. What a rewrite makes gets the line of what it replaces."""
    outer, _rewriting.node = getattr(_rewriting, "node", None), node
    try:
        return original(rewriter, graph, node, *args, **options)
    finally:
        _rewriting.node = outer


def extract_stack(locator: Locator, original: Callable[..., Any], f: Any = None, **options: Any) -> Any:
    """In place of `simple_extract_stack`. It is given `f` only by another of these hooks."""
    frame = calling_frame()
    stack = LocatedStack(original(f or _PlainFrame.first_of(_plain_frames(frame)), **options))
    if stack:
        node = getattr(_rewriting, "node", None)
        stack.location = (node and _known_location(node.outputs[0])) or locate(locator, _outwards(frame))
        if node is not None:
            stack.replaced = _lines_up_to(node)
    return stack or []


def _lines_up_to(node: Any) -> dict[type, Location | None]:
    """A rewrite may rebuild the elementwise ops before its node. An op that occurs on two lines gets none."""
    lines: dict[type, Location | None] = {}
    nodes = [node]
    for each in itertools.islice(nodes, _MAX_REBUILT):
        location = _known_location(each.outputs[0])
        if lines.setdefault(_kind_of(each), location) != location:
            lines[_kind_of(each)] = None
        nodes += [v.owner for v in each.inputs if v.owner and is_a(v.owner.op, "Elemwise", "DimShuffle")]
    return lines


def _kind_of(node: Any) -> type:
    return type(getattr(node.op, "scalar_op", node.op))


def _known_location(variable: Any) -> Location | None:
    stacks = getattr(variable.tag, "trace", None)
    return stacks[0].location_of(variable) if stacks and isinstance(stacks[0], LocatedStack) else None


def locate(locator: Locator, frames: Iterator[Frame]) -> Location | None:
    # The line that applies an op says more than the one in its class that makes every output.
    return locator.in_frames(frame for frame in frames if frame[2] != "make_node")


def calling_frame() -> FrameType | None:
    """The frame that called a hooked function."""
    return next(_plain_frames(sys._getframe(1)), None)


def package_of_frame(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class _PlainFrame:
    """A frame whose callers are those of a run without gradbridge."""

    def __init__(self, frame: FrameType, callers: Iterator[FrameType]) -> None:
        self.f_code, self.f_lineno, self.f_globals = frame.f_code, frame.f_lineno, frame.f_globals
        self._callers = callers

    @classmethod
    def first_of(cls, frames: Iterator[FrameType]) -> _PlainFrame | None:
        frame = next(frames, None)
        return cls(frame, frames) if frame else None

    @cached_property
    def f_back(self) -> _PlainFrame | None:
        return self.first_of(self._callers)


def _plain_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from `frame` outwards, up to the script itself."""
    while frame is not None and frame.f_globals.get("__name__") != "gradbridge.cli":
        if package_of_frame(frame) not in ("gradbridge", "gradbridge_theano") and not is_stand_in(frame):
            yield frame
        frame = frame.f_back


def _outwards(frame: FrameType | None) -> Iterator[Frame]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back
