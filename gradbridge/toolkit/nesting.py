"""Walking nested containers, and giving each parameter one unique name."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from gradbridge.errors import UsageError, describe_type

Children = Callable[[Any], "Iterable[tuple[object, Any]] | None"]


def container_items(value: Any) -> Iterable[tuple[object, Any]] | None:
    """The keys and members of a mapping, list or tuple, and None for anything else."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    return None


def join_name(prefix: str, key: object) -> str:
    """The dotted path of a member."""
    return f"{prefix}.{key}" if prefix else str(key)


def leaves(tree: Any, children: Children = container_items) -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each leaf. `children` opens a container, or returns None."""
    stack: list[tuple[int, str, Iterator[tuple[object, Any]]]] = [(0, "", iter([("", tree)]))]
    open_containers: set[int] = set()
    while stack:
        identity, prefix, members = stack[-1]
        for key, value in members:
            path = join_name(prefix, key)
            inner = children(value)
            if inner is None:
                yield path, value
                continue
            if id(value) in open_containers:
                raise UsageError(
                    f"The {describe_type(value)} at {path!r} holds itself. Pass a nesting without cycles."
                )
            open_containers.add(id(value))
            stack.append((id(value), path, iter(inner)))
            break
        else:
            stack.pop()
            open_containers.discard(identity)


def rebuilt(container: Any, members: list[Any]) -> Any:
    """A container of the same type and keys, with other members."""
    if isinstance(container, MutableMapping):
        result = copy.copy(container) if isinstance(container, dict) else type(container)()
        for key, member in zip(container, members, strict=True):  # A subclass's `update` may take less.
            result[key] = member
        return result
    if isinstance(container, Mapping):
        return type(container)(dict(zip(container, members, strict=True)))  # type: ignore[call-arg]
    return type(container)(*members) if hasattr(container, "_fields") else type(container)(members)


def replace_leaves(tree: Any, replacements: Iterable[Any]) -> Any:
    """A copy of a nesting with new leaves, given in the order of `leaves`."""
    remaining = iter(replacements)

    def copied(value: Any) -> Any:
        members = container_items(value)
        return next(remaining) if members is None else rebuilt(value, [copied(inner) for _, inner in members])

    return copied(tree)


def unique_names(names: Iterable[str]) -> list[str]:
    """Number the repeats: w, w#2, w#3. A nameless lone parameter is called "param"."""
    wanted = [name or "param" for name in names]
    taken = set(wanted)
    if len(taken) == len(wanted):
        return wanted
    counts: dict[str, int] = {}
    result = []
    for name in wanted:
        unique = name
        if name in counts:
            while unique in taken:
                counts[name] += 1
                unique = f"{name}#{counts[name]}"
            taken.add(unique)
        counts.setdefault(name, 1)
        result.append(unique)
    return result


def name_uniquely(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Index variables by unique name. One that is held twice (tied weights) keeps its first name."""
    first: dict[int, tuple[str, Any]] = {}
    for name, value in named:
        first.setdefault(id(value), (name, value))
    names = unique_names(name for name, _ in first.values())
    return {name: value for name, (_, value) in zip(names, first.values(), strict=True)}
