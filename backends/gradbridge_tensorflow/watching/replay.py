"""Running a function's graph again, one eager operation at a time, with no effect on the script.

A variable is copied before it is written. An operation that would run the user's Python, print or advance an
iterator is left out, and whatever depends on it stays unknown.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from gradbridge.plugin import log_fallback
from gradbridge_tensorflow import internals, state
from gradbridge_tensorflow.tracing import places, rules
from gradbridge_tensorflow.tracing.recorder import Recorder
from gradbridge_tensorflow.tracing.walk import CALLS, LOOPS, bodies_of, in_order

_ON_VARIABLES = re.compile(".*VariableOp|Resource.*|VariableShape|Rng.*")
_CHECKS = ("CheckNumerics", "CheckNumericsV2", "IdentityN")


class Saved(NamedTuple):
    """An argument of a function, with its value before the call if it is a variable that may change."""

    tensor: Any
    value: Any

    @classmethod
    def of(cls, tensor: Any) -> Saved:
        return cls(tensor, state.read(tensor) if tensor.dtype == tf.resource else None)


class _Finished(Exception):
    pass


class Replay:
    """Finds the first value that each of some symbolic tensors takes. An unknown value is None."""

    def __init__(self, wanted: Iterable[Any], recorder: Recorder | None = None) -> None:
        self._wanted = {tensor.op for tensor in wanted}
        self._found: dict[Any, list[Any]] = {}
        self._recorder = recorder
        self._copies: dict[int, Any] = {}
        self._own_handles: set[int] = set()
        self._borrowed: set[int] = set()
        """The script's own variables, which may be read."""
        self._watched: dict[Any, Any] = {}

    def watch(self, tensors: Iterable[Any], tape: Any) -> None:
        """Have a tape watch the values that these symbolic tensors take."""
        self._watched = {tensor.op: tape for tensor in tensors}

    @property
    def has_gaps(self) -> bool:
        return any(value is None for values in self._found.values() for value in values)

    def has(self, tensors: Iterable[Any]) -> bool:
        return not self.has_gaps and all(tensor.op in self._found for tensor in tensors)

    def filled(self, structure: Any) -> Any:
        """A nesting of symbolic tensors and sparse gradients, with the values in their place."""

        def value(tensor: Any) -> Any:
            return self._found[tensor.op][tensor.value_index] if tf.is_symbolic_tensor(tensor) else tensor

        return tf.nest.map_structure(value, structure, expand_composites=True)

    def copy_of(self, handle: Any) -> Any:
        return None if tf.is_symbolic_tensor(handle) else self._copies.get(internals.tensor_id(handle))

    def run(self, graph: Any, arguments: Sequence[Saved]) -> None:
        for tensor, value in arguments:
            if value is not None and self.copy_of(tensor) is None:
                self._copy(tensor, value)
            elif value is None and tensor.dtype == tf.resource and internals.stored_type(tensor) is not None:
                self._borrowed.add(internals.tensor_id(tensor))
        try:
            self._call(graph, [t if value is None else self.copy_of(t).handle for t, value in arguments])
        except _Finished:
            return

    def _copy(self, handle: Any, value: Any) -> None:
        copy = self._copies[internals.tensor_id(handle)] = internals.PlainVariable(value)
        self._own_handles.add(internals.tensor_id(copy.handle))
        if self._recorder is not None:
            self._recorder.forget_writes([copy.handle])
            copy.value()  # A tape watches a variable from its first read.

    def _redirected(self, value: Any, is_written: bool) -> Any:
        """A borrowed variable is read until its first write, and its copy from then on."""
        if value is None or internals.tensor_id(value) not in self._borrowed:
            return value
        if is_written and self.copy_of(value) is None:
            self._copy(value, state.read(value))
        return value if (copy := self.copy_of(value)) is None else copy.handle

    def _call(self, graph: Any, arguments: Sequence[Any]) -> list[Any]:
        values = {tensor.op: [value] for tensor, value in zip(graph.inputs, arguments, strict=False)}
        operations = list(in_order(graph.get_operations()))
        readers = Counter(
            t.op for tensors in (graph.outputs, *(op.inputs for op in operations)) for t in tensors
        )
        for operation in operations:
            if operation not in values:
                inputs = [values[tensor.op][tensor.value_index] for tensor in operation.inputs]
                outputs = self._outputs(operation, inputs)
                values[operation] = [*outputs, *[None] * (len(operation.outputs) - len(outputs))]
            if operation in self._watched and operation not in self._found:
                self._watched[operation].watch([value for value in values[operation] if value is not None])
            if operation in self._wanted:
                self._found.setdefault(operation, values[operation])
                if len(self._found) == len(self._wanted):
                    raise _Finished
            for tensor in operation.inputs:
                readers[tensor.op] -= 1
                if not readers[tensor.op]:
                    values[tensor.op] = []
        return [values[tensor.op][tensor.value_index] for tensor in graph.outputs]

    def _outputs(self, operation: Any, inputs: list[Any]) -> list[Any]:
        bodies = bodies_of(operation)
        if bodies and all(body is not None for body in bodies):
            if operation.type in CALLS:
                return self._call(bodies[0], inputs)
            return self._loop(bodies, inputs) if operation.type in LOOPS else self._branch(bodies, inputs)
        if operation.type == "Const":
            return [_constant(operation)]
        if operation.type in _CHECKS:
            return inputs
        if self._borrowed:
            inputs = [self._redirected(value, rules.writes_variable(operation.type)) for value in inputs]
        if any(value is None for value in inputs) or not self._is_harmless(operation, inputs):
            self._spoil(operation, inputs)
            return []
        if self._recorder is not None:
            self._recorder.place = places.of_operation(rules.of_operation(operation), operation, True)
        try:
            outputs = internals.run_operation(
                operation.type, inputs, _attributes(operation), len(operation.outputs)
            )
        except Exception:
            log_fallback(f"{operation.type} cannot be replayed")
            return []
        is_handle = operation.type == "Identity" and inputs[0].dtype == tf.resource
        return inputs if is_handle else outputs

    def _loop(self, bodies: Sequence[Any], values: list[Any]) -> list[Any]:
        body, condition = bodies
        while (goes_on := self._call(condition, values)[0]) is not None:
            if not internals.host_values(goes_on):
                return values
            values = self._call(body, values)
        return self._unknown(body)

    def _branch(self, bodies: Sequence[Any], inputs: list[Any]) -> list[Any]:
        if inputs[0] is None:
            return self._unknown(bodies[0])
        choice = internals.host_values(inputs[0])
        index = int(choice) if inputs[0].dtype != tf.bool else int(not choice)
        return self._call(bodies[index if 0 <= index < len(bodies) else -1], inputs[1:])

    def _unknown(self, body: Any) -> list[Any]:
        """Control flow that cannot be followed. What is wanted from inside it is then unknown too."""
        self._call(body, [None] * len(body.inputs))
        return []

    def _is_harmless(self, operation: Any, inputs: Sequence[Any]) -> bool:
        kind = operation.type
        definition = internals.operation_definition(kind)
        if definition is None or "PyFunc" in kind or any("func" in each.type for each in definition.attr):
            return False
        handles = [internals.tensor_id(value) for value in inputs if value.dtype == tf.resource]
        if handles and kind != "Identity":
            is_own = all(handle in self._own_handles or handle in self._borrowed for handle in handles)
            return bool(is_own and _ON_VARIABLES.fullmatch(kind)) or kind.startswith("LookupTableFind")
        return not definition.is_stateful or "seed2" in operation.node_def.attr

    def _spoil(self, operation: Any, inputs: Sequence[Any]) -> None:
        """A variable whose write was left out cannot be read any more."""
        if rules.writes_variable(operation.type) and inputs[0] is not None:
            self._own_handles.discard(internals.tensor_id(inputs[0]))


def _constant(operation: Any) -> Any:
    dtype = operation.outputs[0].dtype
    return None if dtype == tf.variant else tf.constant(tf.make_ndarray(operation.get_attr("value")), dtype)


def _attributes(operation: Any) -> tuple[Any, ...]:
    flat = []
    for attribute in internals.operation_definition(operation.type).attr:
        value = operation.get_attr(attribute.name)
        if attribute.type == "shape":
            value = _sizes(value)
        elif attribute.type == "list(shape)":
            value = [_sizes(each) for each in value]
        elif attribute.name == "seed":
            value = state.PRIVATE_SEED
        flat += [attribute.name, value]
    return tuple(flat)


def _sizes(shape: Any) -> list[int | None] | None:
    known = tf.TensorShape(shape)
    return None if known.rank is None else list(known.as_list())
