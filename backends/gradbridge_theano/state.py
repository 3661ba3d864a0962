"""Calling a loss function: noting the values that it takes out of the graph, and undoing its writes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from gradbridge.plugin import Nudge, intercept
from gradbridge_theano.internals import Library
from gradbridge_theano.recognition import is_shared
from gradbridge_theano.stacks import calling_frame, package_of_frame
from gradbridge_theano.tracing.builder import Escape

_STREAM_STATE = ("gen_seedgen", "rstate")


class Caller:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._undo: dict[int, Callable[[], None]] = {}
        self._escapes: list[Escape] = []
        self._nudge: Nudge | None = None

    @contextmanager
    def observing(self, nudge: Nudge | None) -> Iterator[Sequence[Escape]]:
        """Writes stay in place afterwards, since the graph is evaluated on them, until `restore`."""
        library = self._library
        self._escapes, self._nudge = [], nudge
        with ExitStack() as stack:
            stack.enter_context(library.keeping_traces(all_threads=False))
            for owner, name, around in (
                (library.SharedVariable, "get_value", self._get_value),
                (library.SharedVariable, "set_value", self._set_value),
                (library.Variable, "eval", self._eval),
                (library.Function, "__call__", self._call_function),
                *((stream, method, self._draw) for stream, method in library.random_streams()),
            ):
                stack.enter_context(intercept(owner, name, around))
            yield self._escapes

    def restore(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()

    def _get_value(self, original: Callable[..., Any], variable: Any, *args: Any, **options: Any) -> Any:
        value = original(variable, *args, **options)
        if value is variable.container.storage[0] and not self._is_internal():
            self._save(variable.container)
        return self._escaped([variable], "get_value", value)

    def _set_value(self, original: Callable[..., Any], variable: Any, *args: Any, **options: Any) -> Any:
        self._save(variable.container)
        return original(variable, *args, **options)

    def _eval(self, original: Callable[..., Any], variable: Any, *args: Any, **options: Any) -> Any:
        return self._escaped([variable], "eval", original(variable, *args, **options))

    def _call_function(self, original: Callable[..., Any], function: Any, *args: Any, **options: Any) -> Any:
        shared = [each for each in function.maker.inputs if is_shared(each.variable)]
        for each in shared:
            if each.update is not None:
                self._save(each.variable.container)
        result = original(function, *args, **options)
        return self._escaped([each.variable for each in shared], "a compiled function", result)

    def _draw(self, original: Callable[..., Any], stream: Any, *args: Any, **options: Any) -> Any:
        if id(stream) not in self._undo:
            state = {
                name: copy.deepcopy(value) for name, value in vars(stream).items() if name in _STREAM_STATE
            }
            state["state_updates"] = list(stream.state_updates)
            self._undo[id(stream)] = partial(vars(stream).update, state)
        return original(stream, *args, **options)

    def _save(self, container: Any) -> None:
        storage = container.storage
        if id(storage) not in self._undo:
            self._undo[id(storage)] = partial(_put_back, storage, storage[0], copy.deepcopy(storage[0]))

    def _escaped(self, variables: Sequence[Any], op: str, value: Any) -> Any:
        if self._is_internal():
            return value
        self._escapes.append(Escape(variables, op, self._library.locator.here()))
        return self._nudged(value)

    def _nudged(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._nudged(each) for each in value]
        if self._nudge is None or not isinstance(value, (np.ndarray, np.generic)):
            return value
        return self._nudge(len(self._escapes) - 1, value)

    def _is_internal(self) -> bool:
        frame = calling_frame()
        return frame is None or package_of_frame(frame) == self._library.name


def _put_back(storage: list[Any], original: Any, contents: Any) -> None:
    """The user may hold the array itself, so it is refilled rather than replaced."""
    if isinstance(original, np.ndarray) and original.flags.writeable and original.shape == contents.shape:
        original[...] = contents
        storage[0] = original
    else:
        storage[0] = contents
