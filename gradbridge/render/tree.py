"""Parameters folded by module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradbridge.report import Verdict
from gradbridge.wording.names import module_prefixes

MAX_CHILDREN = 40
MAX_DEPTH = 12


class Branch(NamedTuple):
    label: str
    verdicts: Sequence[Verdict]
    """All the parameters below it."""
    children: Sequence[Branch] = ()


def fold(verdicts: Sequence[Verdict], prefix: str = "", depth: int = 0) -> list[Branch]:
    """The branches for parameters whose names all start with `prefix`."""
    groups: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        inner = module_prefixes(verdict.name[len(prefix) :]) if depth < MAX_DEPTH else []
        groups.setdefault(inner[0] if inner else f"\0{len(groups)}", []).append(verdict)
    branches = []
    for key, members in groups.items():
        if len(members) == 1:
            branches.append(Branch(members[0].name[len(prefix) :], members))
            continue
        children = fold(members, prefix + key, depth + 1)
        if len(children) == 1:
            branches.append(children[0]._replace(label=key + children[0].label))
        else:
            branches.append(Branch(f"{key}*", members, children))
    while len(branches) > MAX_CHILDREN:
        branches = [_span(branches[i : i + MAX_CHILDREN]) for i in range(0, len(branches), MAX_CHILDREN)]
    return branches


def _span(branches: list[Branch]) -> Branch:
    """One row for a run of siblings, such as layers 0 to 39."""
    if len(branches) == 1:
        return branches[0]
    label = f"{branches[0].label.split(' to ')[0]} to {branches[-1].label.split(' to ')[-1]}"
    return Branch(label, [verdict for branch in branches for verdict in branch.verdicts], branches)
