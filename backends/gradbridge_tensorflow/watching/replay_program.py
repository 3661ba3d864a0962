"""A private copy of a function's graph, which also returns the loss and the gradients.

The script's own graph is never changed, since one more consumer of a tensor can change what gets fused, and
so the last bits. The copy is compiled as the original is, so under XLA its NaNs are those of XLA.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradbridge_tensorflow import internals
from gradbridge_tensorflow.tracing import rules
from gradbridge_tensorflow.tracing.walk import bodies_of, in_order
from gradbridge_tensorflow.watching.iterators import TAKES

CHECKS = ("CheckNumerics", "CheckNumericsV2")
_ON_VARIABLES = re.compile(".*VariableOp|Resource.*|VariableShape|VarIsInitializedOp|DisableCopyOnRead|Rng.*")
_READS = ("LookupTableFind", "LookupTableSize", "Assert", *CHECKS, *TAKES)


class NoReplayError(Exception):
    """The values depend on an operation that may not run twice, such as a call of the script's Python."""


def is_harmless(operation: Any) -> bool:
    """Whether it acts on nothing but variables and iterators, for which a replay has its own."""
    if bodies := bodies_of(operation):
        return all(body is not None and all(map(is_harmless, body.get_operations())) for body in bodies)
    kind = operation.type
    definition = internals.operation_definition(kind)
    if definition is None or "PyFunc" in kind or any("func" in each.type for each in definition.attr):
        return False
    is_random = any(each.name == "seed2" for each in definition.attr)
    return not definition.is_stateful or is_random or kind.startswith(_READS) or _acts_on_a_variable(kind)


def _acts_on_a_variable(kind: str) -> bool:
    return bool(_ON_VARIABLES.fullmatch(kind))


def _changes_a_variable(operation: Any) -> bool:
    inner = (each for body in bodies_of(operation) if body is not None for each in body.get_operations())
    is_write = _acts_on_a_variable(operation.type) and rules.writes_variable(operation.type)
    return is_write or any(map(_changes_a_variable, inner))


class ReplayProgram:
    """Computes `taps`. A `whole` one also makes the function's writes, and gives its results."""

    def __init__(self, graph: Any, taps: Sequence[Any], *, whole: bool, is_xla: bool) -> None:
        self.taps = taps
        results = [*taps, *(graph.outputs if whole else ())]
        writes = filter(_changes_a_variable, graph.get_operations()) if whole else ()
        operations = needed_for([*(tensor.op for tensor in results), *writes])
        inputs, known = list(graph.inputs), set(operations)
        self.positions = [index for index, tensor in enumerate(inputs) if tensor.op in known]
        """The positions of the arguments that the program reads."""

        def copy(*arguments: Any) -> list[Any]:
            made = {inputs[index].op: [new] for index, new in zip(self.positions, arguments, strict=True)}
            for original, (argument,) in made.items():
                internals.copy_handle_data(original.outputs[0], argument)
            for operation in operations:
                if operation not in made:
                    given = [made[tensor.op][tensor.value_index] for tensor in operation.inputs]
                    made[operation] = given if operation.type in CHECKS else _copied(operation, given)
            return [made[tensor.op][tensor.value_index] for tensor in results]

        specs = [tf.TensorSpec(inputs[index].shape, inputs[index].dtype) for index in self.positions]
        self.function = tf.function(copy, autograph=False, jit_compile=is_xla).get_concrete_function(*specs)
        self.written = {self.positions[index] for index in internals.written_inputs(self.function.graph)}


def needed_for(wanted: Sequence[Any]) -> list[Any]:
    """What has to run for these operations, in the script's order. An earlier print, say, does not."""
    needed, seen, stack = set(), set(), [(operation, True) for operation in wanted]
    while stack:
        operation, is_read = entry = stack.pop()
        if entry in seen:
            continue
        seen.add(entry)
        stack += [(earlier, False) for earlier in operation.control_inputs]
        if is_read or _changes_a_variable(operation) or operation.type in TAKES:
            if not is_harmless(operation):
                raise NoReplayError(operation.type)
            needed.add(operation)
            stack += [(tensor.op, True) for tensor in operation.inputs]
    return list(in_order(each for each in wanted[0].graph.get_operations() if each in needed))


def _copied(operation: Any, inputs: Sequence[Any]) -> list[Any]:
    attributes = {name: value for name, value in operation.node_def.attr.items() if name != "_class"}
    with tf.device(operation.device):
        copy = internals.scratch_operation(
            operation.type, inputs, [tensor.dtype for tensor in operation.outputs], attributes
        )
    for old, new in zip(operation.outputs, copy.outputs, strict=True):
        if bodies_of(operation):
            new.set_shape(old.shape)
            internals.copy_handle_data(old, new)
    return list(copy.outputs)
