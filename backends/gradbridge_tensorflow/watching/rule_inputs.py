"""What the hand-written rules in a function's graph get in one call, from a replay of its forward pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from gradbridge_tensorflow.custom_rules import Listener
from gradbridge_tensorflow.tracing.rules import gradient_override
from gradbridge_tensorflow.watching.replay import Replay, Variables

_ITERATIONS = 2
"""A rule in a loop is judged on its second iteration, since the first often starts from zeros."""


class _Finished(Exception):
    pass


def offer_rules(
    listener: Listener, graph: Any, start: Callable[[], Sequence[Any]], saved: Mapping[int, Any]
) -> None:
    """`start` gives the arguments, and `saved` are the earlier values of the variables among them."""
    if wanted := listener.wanted_in(graph):
        spy = _Spy(Variables(saved), wanted)
        with suppress(_Finished, tf.errors.OutOfRangeError):
            spy.call(graph, start())
        for name, inputs in spy.found.items():
            listener.offer(name, inputs[listener.arguments_of(name)])


class _Spy(Replay):
    def __init__(self, variables: Variables, wanted: Collection[str]) -> None:
        super().__init__(variables)
        self.found: dict[str, Sequence[Any]] = {}
        self._missing = Counter(dict.fromkeys(wanted, _ITERATIONS))
        self._loops = 0

    def _outputs(self, operation: Any, inputs: list[Any]) -> Sequence[Any]:
        if operation.type == "IdentityN" and self._missing[name := gradient_override(operation)] > 0:
            self.found[name] = inputs
            self._missing[name] -= 1 if self._loops else _ITERATIONS
            if not +self._missing:
                raise _Finished
        return super()._outputs(operation, inputs)

    def _loop(self, bodies: Sequence[Any], values: Sequence[Any]) -> Sequence[Any]:
        self._loops += 1
        results = super()._loop(bodies, values)
        self._loops -= 1
        return results
