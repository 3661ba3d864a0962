"""A forward and a backward pass on numbers, put together from the library's rule for each op.

The result is that of `grad`, but a rule that raises affects only what lies behind it, the gradient
can be seen at every op, and nothing recurses on the depth of the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradbridge.plugin import Failure, describe_error
from gradbridge_theano.evaluation.interpreter import Failed, Interpreter, Kernel, Program, applied, leaf_value
from gradbridge_theano.parameters import Values
from gradbridge_theano.recognition import is_continuous, is_numeric, is_sparse
from gradbridge_theano.tracing import operations
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.places import Places
from gradbridge_theano.tracing.rules import Rule, Rules

SILENT = object()
"""The zeros that a rule such as floor's sends back whatever it gets. They still make `grad` look further."""


class Cell:
    """One value. Its `gradient` is None, `SILENT`, a `Failure` or numbers."""

    __slots__ = ("active", "gradient", "held", "value")

    def __init__(self, value: Any, active: bool = False) -> None:
        self.value, self.active = value, active
        self.gradient: Any = None
        self.held = False

    def receive(self, gradient: Any) -> None:
        own = self.gradient
        if gradient is None or isinstance(own, Failure) or (gradient is SILENT and own is not None):
            return
        if own is None or own is SILENT or isinstance(gradient, Failure):
            self.gradient = gradient
        else:
            total = own + gradient
            self.gradient = np.asarray(total) if isinstance(total, np.matrix) else total


class Entry(NamedTuple):
    """One op on the tape."""

    node: Any
    places: Places
    inputs: Sequence[Cell]
    outputs: Sequence[Cell]
    pullback: Callable[[list[Any]], list[Any]] | None = None
    """For an entry that is not the whole of its node."""


class Tape:
    def __init__(self, interpreter: Interpreter, rules: Rules, objective: Objective, values: Values) -> None:
        self.entries: list[Entry] = []
        self.interpreter, self.objective = interpreter, objective
        self._rules = rules
        self._parameters = set(objective.trainable.values())
        self.cells = {
            variable: Cell(value, variable in self._parameters) for variable, value in values.items()
        }

    def forward(self) -> None:
        program = self.interpreter.program((), self.objective.outputs)
        self.record(program, self.cells, Places(self.interpreter.library))

    def record(self, program: Program, cells: dict[Any, Cell], places: Places) -> list[Cell]:
        for leaf in program.leaves:
            if leaf not in cells:
                cells[leaf] = Cell(leaf_value(leaf), leaf in self._parameters)
        for node, kernel in program.steps:
            outputs = self.apply(node, kernel, [cells[variable] for variable in node.inputs], places)
            for variable, cell in zip(node.outputs, outputs, strict=True):
                cell.active |= variable in self._parameters
                cell.held |= variable in self.objective.held
                cells[variable] = cell
        return [cells[output] for output in program.outputs]

    def apply(self, node: Any, kernel: Kernel, inputs: list[Cell], places: Places) -> list[Cell]:
        values = applied(node, kernel, [cell.value for cell in inputs])
        active = any(inputs[index].active for index in operations.read_positions(node))
        outputs = [Cell(v, active and is_numeric(each)) for v, each in zip(values, node.outputs, strict=True)]
        self.entries.append(Entry(node, places, inputs, outputs))
        return outputs

    def backward(self) -> Iterator[tuple[Entry, list[Any], list[Any]]]:
        """Yield each entry from the last on, with the gradients of its outputs and what it sends back."""
        for term in self.objective.terms.values():
            cell, known = self.cells[term], self.objective.known.get(term)
            cell.receive(np.ones_like(cell.value, float) if known is None else self.cells[known].value)
        kept = {self.cells.get(variable) for variable in self._parameters}
        while self.entries:
            entry = self.entries.pop()
            arrived = [None if cell.held else cell.gradient for cell in entry.outputs]
            if all(gradient is None for gradient in arrived):
                sent = [None] * len(entry.inputs)
            else:
                sent = (entry.pullback or partial(self._pull_back, entry))(arrived)
            for cell, gradient in zip(entry.inputs, sent, strict=True):
                cell.receive(gradient)
            yield entry, arrived, sent
            for cell in entry.outputs:
                if cell not in kept:
                    cell.value = cell.gradient = None

    def _pull_back(self, entry: Entry, arrived: list[Any]) -> list[Any]:
        node = entry.node
        sent: list[Any] = [None] * len(entry.inputs)
        inputs = tuple(index for index in operations.read_positions(node) if entry.inputs[index].active)
        outputs = tuple(index for index, gradient in enumerate(arrived) if gradient is not None)
        if not inputs:
            return sent
        rule = self._rules.of(node, inputs, outputs)
        failure = next((gradient for gradient in arrived if isinstance(gradient, Failure)), None)
        wanted = []
        for index, edge in rule.edges.items():
            if edge.kind in ("undefined", "failing"):
                sent[index] = _failure(entry, outputs[0], edge.error)
            elif edge.kind != "disconnected":
                sent[index] = failure or SILENT
                live = any(arrived[output] is not SILENT for output in edge.outputs)
                if live and not failure and is_continuous(node.inputs[index]):
                    wanted.append(index)
        if wanted:
            for index, value in zip(wanted, self._evaluate(rule, wanted, entry, arrived), strict=True):
                has_failed = isinstance(value, Failed)
                sent[index] = (
                    _failure(entry, outputs[0], describe_error(value.error)) if has_failed else value
                )
        return sent

    def _evaluate(self, rule: Rule, wanted: list[int], entry: Entry, arrived: list[Any]) -> list[Any]:
        program = self.interpreter.program(rule.arguments, [rule.edges[index].gradient for index in wanted])
        arguments = [cell.value for cell in (*entry.inputs, *entry.outputs)]
        for gradient, cell in zip(arrived, entry.outputs, strict=True):
            if gradient is not None:
                arguments.append(_cotangent(rule.arguments[len(arguments)], gradient, cell.value))
        return self.interpreter.run(program, arguments)


def _cotangent(variable: Any, gradient: Any, value: Any) -> Any:
    """A gradient in the type that a rule expects. A dense value may get a sparse one, and the reverse."""
    if isinstance(value, Failed):
        return value
    if gradient is SILENT:
        gradient = np.zeros(np.shape(value))
    if is_sparse(variable):
        return type(value)(gradient, dtype=variable.type.dtype)
    return np.asarray(gradient.toarray() if hasattr(gradient, "toarray") else gradient, variable.type.dtype)


def _failure(entry: Entry, index: int, error: str | None) -> Failure:
    op, output = entry.node.op, entry.node.outputs[index]
    cause, detail, hint = operations.cause_of_refusal(op, output, error)
    name, location = operations.name_of(op, output), entry.places.of(output)
    return Failure("backward_failed" if error else cause, name, location, detail, hint)
