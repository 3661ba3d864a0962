"""`value_and_grad`: expressions without data, and numbers from a cached function with it."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

import gradbridge
from gradbridge.plugin import TOTAL, Differentiation, Problem, leaves, replace_leaves
from gradbridge_theano.internals import Library
from gradbridge_theano.losses import fed_values, has_data, terms_of, total_of
from gradbridge_theano.parameters import Values, named_variables, stored_value
from gradbridge_theano.recognition import (
    is_constant,
    is_disconnected,
    is_free,
    is_null,
    is_sparse,
    library_of,
)
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.operations import identity_of
from gradbridge_theano.tracing.traversal import Order, ordered_with_updates, substituted

MAX_CACHED = 32
_Entry = TypeVar("_Entry")


class _Recent(OrderedDict[Hashable, _Entry]):
    """Forgets the entry that was used longest ago, and with it the model that the entry keeps alive."""

    def find(self, key: Hashable) -> _Entry | None:
        if key in self:
            self.move_to_end(key)
        return self.get(key)

    def keep(self, key: Hashable, value: _Entry) -> _Entry:
        self[key] = value
        if len(self) > MAX_CACHED:
            self.popitem(last=False)
        return value


class _Caches(threading.local):
    """A compiled function cannot be called from two threads at once."""

    def __init__(self) -> None:
        self.graphs: _Recent[_Graph] = _Recent()
        self.steps: _Recent[CompiledGradient] = _Recent()


_caches = _Caches()


class _Graph(NamedTuple):
    objective: Objective
    extras: Sequence[Any]
    """The symbolic parts of the auxiliary value."""
    order: Order
    updates: Mapping[Any, Any]
    free: Sequence[Any]
    form: Hashable
    """Equal for graphs that differ only in their leaves."""


def differentiate(library: Library, problem: Problem) -> Differentiation:
    variables = named_variables(library, problem.params)
    terms, aux = terms_of(library, problem)
    objective = Objective(terms, Objective(terms, variables).trainable)
    aux_leaves = [leaf for _, leaf in leaves(aux)] if problem.has_aux else []
    graph = _graph_of(objective, [leaf for leaf in aux_leaves if library_of(leaf)], callable(problem.loss))
    if not has_data(problem, graph.free):
        total = total_of(terms.values())
        found = _gradients(library, total, objective)
        zeros = {n: _dense(library, v).zeros_like() for n, v in objective.variables.items() if n not in found}
        return _result(total, aux, found, zeros, objective)

    values = fed_values(library, problem.feed, [*graph.order.leaves, *variables.values()], graph.free)
    step = _step_for(library, graph, values, callable(problem.loss))
    total, extras, found = step.run(graph, values)
    if problem.has_aux:
        computed = iter(extras)
        aux = replace_leaves(aux, [next(computed) if library_of(leaf) else leaf for leaf in aux_leaves])
    zeros = {name: _zeros(v, values) for name, v in objective.variables.items() if name not in found}
    return _result(total, aux, found, zeros, objective)


def _result(
    total: Any, aux: Any, found: Mapping[str, Any], zeros: Mapping[str, Any], objective: Objective
) -> Differentiation:
    # The zeros are made here, since a variable alone does not say whether they should be symbolic.
    gradients = {name: found[name] if name in found else zeros[name] for name in objective.variables}
    return Differentiation(total, aux, gradients, objective.variables, unreached=list(zeros))


def _gradients(library: Library, total: Any, objective: Objective) -> dict[str, Any]:
    """The gradients of those parameters that have one. For many others `grad` would give silent zeros."""
    if not objective.variables:
        return {}
    links = gradbridge.connectivity(objective.terms, objective.variables, backend=library.name)[TOTAL]
    reached = {name: variable for name, variable in objective.variables.items() if links[name].status == "ok"}
    if not reached:
        return {}
    wrt = list(reached.values())
    gradients = library.grad(total, wrt, watched=True)
    if any(is_null(gradient) or is_disconnected(gradient) for gradient in gradients):
        library.module.grad(total, wrt)  # Raises the library's own explanation.
    return dict(zip(reached, gradients, strict=True))


def _dense(library: Library, variable: Any) -> Any:
    return library.dense_from_sparse(variable) if is_sparse(variable) else variable


def _zeros(variable: Any, values: Values) -> Any:
    if variable not in values and (is_free(variable) or variable.owner is not None):
        raise gradbridge.UsageError(f"The loss gives {variable} no gradient, and feed gives it no shape.")
    value = values[variable] if variable in values else stored_value(variable)
    return np.zeros(value.shape, variable.type.dtype)


def _graph_of(objective: Objective, extras: Sequence[Any], is_new: bool) -> _Graph:
    key = (*objective.terms.values(), None, *objective.variables.items(), None, *extras)
    if not is_new and (known := _caches.graphs.find(key)):
        return known
    outputs = [*objective.terms.values(), *extras]
    order, updates = ordered_with_updates(outputs)
    free = [leaf for leaf in order.leaves if is_free(leaf)]
    form = _form(objective, outputs, order, updates) if is_new else key
    graph = _Graph(objective, extras, order, updates, free, form)
    return graph if is_new else _caches.graphs.keep(key, graph)


def _form(objective: Objective, outputs: Sequence[Any], order: Order, updates: Mapping[Any, Any]) -> Hashable:
    numbers = {leaf: number for number, leaf in enumerate(order.leaves)}
    parts: list[Hashable] = [tuple(leaf.type for leaf in order.leaves)]
    for node in order.nodes:
        parts.append((identity_of(node.op), *[numbers[variable] for variable in node.inputs]))
        numbers.update({output: len(numbers) + index for index, output in enumerate(node.outputs)})
    parts.append(tuple(numbers[variable] for variable in (*outputs, *updates, *updates.values())))
    parts.append(tuple((name, numbers.get(variable)) for name, variable in objective.variables.items()))
    return len(objective.terms), *parts


def _step_for(library: Library, graph: _Graph, values: Values, is_new: bool) -> CompiledGradient:
    """A loss function builds a new graph on every call. Leaves that change become inputs of one function."""
    key = graph.form if is_new else (id(graph), *values)
    step = _caches.steps.find(key)
    if step is not None and not is_new:
        return step
    own = graph.order.leaves
    varying = {index for index, leaf in enumerate(own) if leaf in values}
    if step is not None:
        varying.update(step.varying)
        fixed = (index for index in range(len(own)) if index not in varying)
        varying.update([index for index in fixed if not _is_same(own[index], step.graph.order.leaves[index])])
        if len(varying) == len(step.varying):
            return step
    return _caches.steps.keep(key, CompiledGradient(library, graph, varying))


def _is_same(leaf: Any, earlier: Any) -> bool:
    if leaf is earlier or not (is_constant(leaf) and is_constant(earlier)):
        return leaf is earlier
    if isinstance(leaf.data, np.ndarray):
        return np.array_equal(leaf.data, earlier.data)
    return not is_sparse(leaf) and bool(leaf.data == earlier.data)


class CompiledGradient:
    """A compiled forward and backward pass, for every graph of one form."""

    def __init__(self, library: Library, graph: _Graph, varying: Collection[int]) -> None:
        self.graph, self.varying = graph, sorted(varying)
        own = graph.order.leaves
        inputs = {own[index]: own[index] for index in self.varying}
        inputs |= {leaf: leaf.type(leaf.name) for leaf in inputs if not is_free(leaf)}
        self._written = [index for index in self.varying if own[index] in graph.updates]

        copies = substituted(graph.order, inputs)

        def copied(group: Mapping[Any, Any]) -> dict[Any, Any]:
            return {key: copies.get(variable, variable) for key, variable in group.items()}

        terms, variables = copied(graph.objective.terms), copied(graph.objective.variables)
        extras, updates = copied(dict(enumerate(graph.extras))), copied(graph.updates)
        with library.without_test_values():
            total = total_of(terms.values())
            gradients = _gradients(library, total, Objective(terms, variables))
            self._names = list(gradients)
            self._function = library.module.function(
                list(inputs.values()),
                [total, *extras.values(), *gradients.values(), *(updates[own[i]] for i in self._written)],
                updates=[(shared, update) for shared, update in updates.items() if shared not in inputs],
                on_unused_input="ignore",
            )
        self._function.trust_input = True

    def run(self, graph: _Graph, values: Values) -> tuple[Any, list[Any], dict[str, Any]]:
        own = graph.order.leaves
        inputs = (own[index] for index in self.varying)
        results = iter(self._function(*(values[i] if i in values else stored_value(i) for i in inputs)))
        total, extras = next(results), [next(results) for _ in graph.extras]
        gradients = {name: next(results) for name in self._names}
        for index, value in zip(self._written, results, strict=True):
            if own[index] not in values:
                own[index].set_value(value, borrow=True)
        return total, extras, gradients
