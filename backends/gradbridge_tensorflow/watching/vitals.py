"""The pulse of the variables that a tf.function writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from gradbridge_tensorflow import internals
from gradbridge_tensorflow.watching.calls import Request
from gradbridge_tensorflow.watching.moments import moments_of


class Vitals:
    """Variables are known by their position among the function's arguments."""

    def __init__(
        self, graph: Any, arguments: Sequence[Any], dtypes: Mapping[int, Any], requests: Sequence[Request]
    ) -> None:
        self._dtypes = dtypes
        handles = {n: h for request in requests for n, h in request.handles().items()}
        large = {n for r in requests for n in r.results if r.is_large_table(n)}
        trained = {internals.tensor_id(handle): name for name, handle in handles.items() if name not in large}
        sizes = {internals.stored_bytes(handle) for name, handle in handles.items() if name not in large}
        floats = [
            i for i in sorted(internals.written_inputs(graph).intersection(dtypes)) if dtypes[i].is_floating
        ]
        names = {i: name for i in floats if (name := trained.get(internals.tensor_id(arguments[i])))}
        self._summed = list(names) or [
            i for i in floats if internals.stored_bytes(arguments[i]) in sizes - {4, 8}
        ]
        """The trained variables that are written, or else the buffers in which their gradients add up."""
        moments = moments_of(graph, arguments, names, [index for index in floats if index not in names])
        self._squared = list(moments.values())
        self._names = [*names.values(), *(names[weight] for weight in moments)]

    def take(self, arguments: Sequence[Any]) -> Any:
        """A vector for `read`, or None if the function writes no weights."""
        handles = [arguments[index] for index in (*self._summed, *self._squared)]
        return internals.call_unseen(self._function, handles) if handles else None

    def read(self, vector: Any) -> tuple[float, dict[str, float]]:
        """A sum that is finite if the weights are, and the imprints. A moment's replaces its weight's."""
        numbers = internals.host_values(vector).tolist()
        return sum(numbers[: len(self._summed)]), dict(zip(self._names, numbers, strict=False))

    @cached_property
    def _function(self) -> Any:
        dtypes = [self._dtypes[index] for index in (*self._summed, *self._squared)]

        def reduced(*handles: Any) -> Any:
            values = [
                tf.raw_ops.ReadVariableOp(resource=h, dtype=d) for h, d in zip(handles, dtypes, strict=True)
            ]
            # A sum of float16 values would overflow.
            values = [each * 0 if each.dtype == tf.float16 else each for each in values]
            count = len(self._summed)
            numbers = [*map(tf.reduce_sum, values[:count]), *map(tf.nn.l2_loss, values[count:])]
            return tf.stack([tf.cast(each, tf.float32) for each in numbers])

        specs = [tf.TensorSpec((), tf.resource)] * len(dtypes)
        return tf.function(reduced, autograph=False).get_concrete_function(*specs)
