"""Telling a value that left the framework for a log from one that comes back into the loss.

No trace follows a Python float. So the loss is run again with the escaped value changed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from gradbridge.analysis.links import Escapes, trainable_nodes
from gradbridge.analysis.reach import Reach
from gradbridge.contract.backend import Nudge, Run
from gradbridge.debug import log_fallback
from gradbridge.evidence.graph import Graph, ancestors
from gradbridge.evidence.location import site_of
from gradbridge.evidence.measurements import Gradient, Gradients, Parameter

MAX_RERUNS = 40
MAX_SPLIT_PER_LINE = 8
GENTLE = 0.0625
# Far enough in both directions to move an int() or cross a threshold.
STRENGTHS = (GENTLE, 1.5, -1.5)


def nudged(value: Any, strength: float) -> Any:
    """A value of the same type that differs. Gentle nudges leave branches and index arrays alone."""
    import numpy as np

    if isinstance(value, list):
        return _nudged_list(value, strength)
    array = np.asarray(value)
    # Uneven, so that standardising or taking differences does not undo it.
    pattern = 0.5 + 0.5 * np.cos(np.arange(array.size) ** 2.0).reshape(array.shape)
    if array.dtype.kind == "b":
        result = array if strength == GENTLE else ~array
    elif array.dtype.kind in "iu":
        towards_zero = np.where(array > 0, array - 1, array + 1)
        result = array if strength == GENTLE and array.ndim else np.where(pattern > 0.5, towards_zero, array)
    elif strength == GENTLE:
        result = np.where(array == 0, strength * pattern, array * (1 - strength * pattern))
    else:
        result = array + strength * pattern * (1 + np.abs(array))
    result = np.asarray(result).astype(array.dtype)
    if isinstance(value, np.ndarray):
        return result
    return result[()] if isinstance(value, np.generic) else result.item()


def _nudged_list(values: list[Any], strength: float) -> Any:
    import numpy as np

    if any(isinstance(value, list) for value in values):
        return [nudged(value, strength) for value in values]
    return nudged(np.asarray(values), strength).tolist()


class EscapeCheck:
    def __init__(
        self,
        rerun: Callable[[Nudge], Run],
        graph: Graph,
        parameters: Sequence[Parameter],
        losses: Mapping[str, float],
        gradients: Gradients | None,
    ) -> None:
        self.rerun, self.graph, self.losses, self.gradients = rerun, graph, losses, gradients
        self.trainable = trainable_nodes(graph, parameters)
        self.result = Escapes()
        self.reruns = 0
        self.is_steady: bool | None = None

    def escapes(self) -> Escapes:
        graph = self.graph
        reach = Reach(graph, graph.terms.values())
        dependent = self._escapes_of(self.trainable)
        decisive = self._escapes_of(node for node in self.trainable if not reach.depends_on(node))
        if not all(map(math.isfinite, self.losses.values())):
            return Escapes(unconfirmed=[graph.escapes[index] for index in decisive])
        # Only a parameter that has no other explanation is worth the risk of sending code down new branches.
        self._search(decisive, STRENGTHS)
        self._search(sorted(set(dependent) - set(decisive)), STRENGTHS[:1])
        if self.gradients is not None:
            self._find_summands(
                [index for index in dependent if graph.escapes[index] in self.result.confirmed]
            )
        return self.result

    def _escapes_of(self, parameters: Iterable[int]) -> list[int]:
        graph = self.graph
        readers: dict[int, list[int]] = {}
        for node in ancestors(graph.escapes, graph.sources):
            for source in graph.sources(node):
                readers.setdefault(source, []).append(node)
        derived = ancestors(parameters, lambda node: readers.get(node, ()))
        return [index for index, node in enumerate(graph.escapes) if node in derived]

    def _by_line(self, indices: Sequence[int]) -> list[list[int]]:
        lines: dict[object, list[int]] = {}
        for index in indices:
            lines.setdefault(site_of(self.graph.locations[self.graph.escapes[index]]), []).append(index)
        return list(lines.values())

    def _search(self, indices: Sequence[int], strengths: Sequence[float]) -> None:
        """Nudge all at once. If that changes the loss, nudge each line, then each value of a line."""
        groups = [list(indices)] if indices else []
        for group in groups:
            changed = self._changed_terms(group, strengths)
            if changed is not None and not changed:
                continue
            parts = self._by_line(group)
            if len(parts) == 1 and len(group) <= MAX_SPLIT_PER_LINE:
                parts = [[index] for index in group]
            nodes = [self.graph.escapes[index] for index in group]
            if len(parts) > 1 and self.is_steady is not False and self.reruns + len(parts) < MAX_RERUNS:
                groups += parts
            elif changed and len(self._by_line(group)) == 1:
                self.result.confirmed.update(dict.fromkeys(nodes, changed))
            else:
                self.result.unconfirmed += nodes

    def _changed_terms(self, indices: Collection[int], strengths: Sequence[float]) -> list[str] | None:
        """The terms that a nudge changes, or None if that cannot be told."""
        raised = 0
        for strength in strengths:
            if self.reruns >= MAX_RERUNS or self.is_steady is False:
                return None
            losses = self._losses(indices, strength)
            if losses is None:
                raised += 1
            elif changed := [term for term, value in self.losses.items() if losses.get(term) != value]:
                if self.is_steady is None:
                    self.is_steady = self._losses((), strength) == self.losses
                return changed if self.is_steady else None
        # One value that trips a guard when pushed far, and changes nothing otherwise, is only being checked.
        return None if raised == len(strengths) or (raised and len(indices) > 1) else []

    def _run(self, indices: Collection[int], strength: float) -> Run:
        self.reruns += 1
        chosen = set(indices)
        return self.rerun(lambda index, value: nudged(value, strength) if index in chosen else value)

    def _losses(self, indices: Collection[int], strength: float) -> dict[str, float] | None:
        try:
            return dict(self._run(indices, strength).losses() or {}) or None
        except (Exception, SystemExit):
            log_fallback("the loss raised on a made-up value")
            return None

    def _find_summands(self, indices: Sequence[int]) -> None:
        norms = _norms(self.gradients)
        for group in self._by_line(indices):
            if self.reruns >= MAX_RERUNS or not any(norms.values()):
                return
            try:
                run = self._run(group, GENTLE)
                additive = _norms(run.gradients()) == norms and run.losses() != self.losses
            except (Exception, SystemExit):
                log_fallback("the loss raised on a made-up value")
                continue
            if additive:
                self.result.additive += [self.graph.escapes[index] for index in group]


def _norms(gradients: Gradients | None) -> dict[str, float]:
    return {name: value.norm for name, value in (gradients or {}).items() if isinstance(value, Gradient)}
