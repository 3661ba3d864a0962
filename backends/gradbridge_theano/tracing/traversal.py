"""Walking a symbolic graph without recursion."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from gradbridge_theano.internals import default_update_of
from gradbridge_theano.recognition import is_shared


class Order(NamedTuple):
    nodes: list[Any]
    """Each after those whose outputs it reads."""
    leaves: list[Any]
    """The variables that no node among them computes, apart from the given inputs."""
    variables: set[Any]
    """All variables that are read or asked for."""


def ordered(outputs: Iterable[Any], inputs: Collection[Any] = ()) -> Order:
    """All that lies between `inputs` and `outputs`."""
    order = Order([], [], set(inputs))
    _extend(order, outputs, set())
    return order


def ordered_with_updates(outputs: Iterable[Any]) -> tuple[Order, dict[Any, Any]]:
    """As `ordered`, and through the default updates that a function for `outputs` would apply."""
    order, opened, updates = Order([], [], set()), set[Any](), {}
    _extend(order, outputs, opened)
    for leaf in order.leaves:  # The list grows as updates bring further shared variables.
        if is_shared(leaf) and (update := default_update_of(leaf)) is not None:
            updates[leaf] = update
            _extend(order, [update], opened)
    return order, updates


def substituted(order: Order, replacements: Mapping[Any, Any]) -> dict[Any, Any]:
    """The copy of each variable that changes when leaves are replaced by others of the same type."""
    copies = dict(replacements)
    for node in order.nodes:
        if any(variable in copies for variable in node.inputs):
            copy = node.clone()
            copy.inputs = [copies.get(variable, variable) for variable in node.inputs]
            copies.update(zip(node.outputs, copy.outputs, strict=True))
    return copies


def _extend(order: Order, outputs: Iterable[Any], opened: set[Any]) -> None:
    nodes, leaves, seen = order
    stack = [(None, iter(outputs))]
    while stack:
        for variable in stack[-1][1]:
            if variable in seen:
                continue
            seen.add(variable)
            if variable.owner is None:
                leaves.append(variable)
            elif variable.owner not in opened:
                opened.add(variable.owner)
                stack.append((variable.owner, iter(variable.owner.inputs)))
                break
        else:
            if (node := stack.pop()[0]) is not None:
                nodes.append(node)
