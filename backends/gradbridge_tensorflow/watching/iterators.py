"""Keeping the batches that a compiled step takes from a tf.data iterator, so that it can be replayed.

The step is handed a stand-in, which takes an element from the script's iterator whenever it is asked for one.
The script's graph and the order of its data stay as they are.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from gradbridge_tensorflow import internals
from gradbridge_tensorflow.tracing.walk import BRANCHES, LOOPS, functions_of

TAKES = ("IteratorGetNext", "IteratorGetNextAsOptional")
_ENDLESS = 2**62
_HANDLE = tf.TensorSpec((), tf.resource)


def uses_of(handle: Any) -> Iterator[Any]:
    """The operations that use a symbolic resource, those inside calls, loops and branches included."""
    for operation in handle.consumers():
        bodies = [body for body in functions_of(operation) if body is not None]
        if operation.type == "Identity":
            yield from uses_of(operation.outputs[0])
        elif not bodies or "Dataset" in operation.type:
            yield operation
        else:
            for index in [i for i, tensor in enumerate(operation.inputs) if tensor is handle]:
                inner = index - 1 if operation.type in BRANCHES else index  # A branch gets no predicate.
                for body in bodies:
                    yield from uses_of(body.inputs[inner])
                yield from uses_of(operation.outputs[index]) if operation.type in LOOPS else ()


class Tee:
    """Keeps the elements of one iterator argument. `take` is an operation that takes one from it."""

    def __init__(self, take: Any) -> None:
        shapes = [tf.TensorShape(shape) for shape in take.get_attr("output_shapes")]
        self._layout = {"output_types": take.get_attr("output_types"), "output_shapes": shapes}
        # An element is kept as one scalar, whatever its parts and their shapes.
        self._queue = tf.queue.FIFOQueue(2**31 - 1, [tf.variant], [()])
        layout, queue = self._layout, self._queue

        def pull(count: Any, iterator: Any) -> Any:
            parts = tf.raw_ops.IteratorGetNext(iterator=iterator, **layout)
            queue.enqueue(tf.raw_ops.OptionalFromValue(components=parts))
            return parts

        self._pull = _traced(pull, tf.TensorSpec((), tf.int64), _HANDLE)
        self._unpack = _traced(
            lambda kept: tf.raw_ops.OptionalGetValue(optional=kept, **layout), tf.TensorSpec((), tf.variant)
        )
        self._stand_ins: dict[int, Any] = {}
        self.element_bytes = 0

    def stand_in(self, iterator: Any) -> Any:
        """The iterator to pass to the step. It goes with the script's, whose buffers it would keep alive."""
        if (key := internals.tensor_id(iterator)) not in self._stand_ins:
            self._stand_ins[key] = self.playback([], then=iterator)
            weakref.finalize(iterator, self._stand_ins.pop, key, None).atexit = False
        return self._stand_ins[key]

    def put_back(self, iterator: Any, kept: Sequence[Any]) -> None:
        """Have the stand-in begin with elements that a replay has taken ahead of the real call."""
        self.stand_in(iterator)
        self._stand_ins[internals.tensor_id(iterator)] = self.playback(kept, then=iterator)

    def taken(self) -> list[Any]:
        """What has been taken since this was last asked: one vector of elements, or none."""
        if not (count := int(internals.host_values(self._queue.size()))):
            return []
        elements = self._queue.dequeue_many(count)
        if not self.element_bytes:
            parts = [part for part in self._unpack(elements[0]) if part.dtype.is_numpy_compatible]
            self.element_bytes = 1 + sum(internals.size(part) * part.dtype.size for part in parts)
        return [elements]

    def playback(self, kept: Sequence[Any], then: Any = None) -> Any:
        """An iterator over kept elements, which goes on with those of `then` if that is given."""
        with tf.device("CPU:0"):
            dataset = self._mapped(tf.data.Dataset.range(0 if then is None else _ENDLESS), self._pull, then)
            for elements in kept[::-1]:
                earlier = self._mapped(tf.data.Dataset.from_tensor_slices(elements), self._unpack)
                dataset = earlier.concatenate(dataset)
            options = tf.data.Options()  # Reading ahead would take elements that the step never asks for.
            options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
            options.experimental_optimization.apply_default_optimizations = False
            handle = tf.raw_ops.AnonymousIteratorV3(**self._layout)
            variant = tf.data.experimental.to_variant(dataset.with_options(options))
            tf.raw_ops.MakeIterator(dataset=variant, iterator=handle)
        return handle

    def _mapped(self, dataset: Any, function: Any, iterator: Any = None) -> Any:
        if function is self._pull and iterator is None:
            iterator = self._queue.queue_ref  # Any resource will do for a function that is never called.
        variant = tf.raw_ops.MapDataset(
            input_dataset=tf.data.experimental.to_variant(dataset),
            other_arguments=[*([] if iterator is None else [iterator]), *function.captured_inputs],
            f=function,
            preserve_cardinality=False,  # The end of the script's data is then the end of these.
            **self._layout,
        )
        specs = map(tf.TensorSpec, self._layout["output_shapes"], self._layout["output_types"])
        return tf.data.experimental.from_variant(variant, tuple(specs))


def _traced(function: Any, *specs: Any) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)
