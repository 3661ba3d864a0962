"""Telling a value that left the framework for a log from one that comes back into the loss.

No trace follows a Python float. So the loss is run again with the escaped value changed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from gradbridge.analysis.links import Escapes, trainable_nodes
from gradbridge.analysis.reach import Reach
from gradbridge.contract.backend import Nudge, Run
from gradbridge.debug import log_answer
from gradbridge.diagnosis.baseline import ROUNDING, Baseline, Readings
from gradbridge.evidence.graph import Graph, ancestors
from gradbridge.evidence.location import site_of
from gradbridge.evidence.measurements import Gradient, Gradients, Parameter

MAX_RERUNS = 40
MAX_SPLIT_PER_LINE = 8
GENTLE = 0.0625
# Far enough in both directions to move an int() or cross a threshold.
STRENGTHS = (GENTLE, 1.5, -1.5)
LOUD = 100.0
"""Takes over where a gentle nudge is lost in noise. Like that, it leaves booleans and index arrays alone."""


def nudged(value: Any, strength: float) -> Any:
    """A value of the same type that differs. Gentle nudges leave branches and index arrays alone."""
    import numpy as np

    if isinstance(value, list):
        return _nudged_list(value, strength)
    array = np.asarray(value)
    # Uneven, so that standardising or taking differences does not undo it.
    pattern = 0.5 + 0.5 * np.cos(np.arange(array.size) ** 2.0).reshape(array.shape)
    is_careful = strength in (GENTLE, LOUD)
    if array.dtype.kind == "b":
        result = array if is_careful else ~array
    elif array.dtype.kind in "iu":
        towards_zero = np.where(array > 0, array - 1, array + 1)
        result = array if is_careful and array.ndim else np.where(pattern > 0.5, towards_zero, array)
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
        self.baseline = Baseline(losses, partial(self._losses, (), GENTLE))
        self.telling_strengths: dict[int, float] = {}
        """For each escape, the strength of the nudge that changed the loss."""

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
            if len(parts) > 1 and self.baseline.is_steady and self.reruns + len(parts) < MAX_RERUNS:
                groups += parts
            elif changed and len(self._by_line(group)) == 1:
                self.result.confirmed.update(dict.fromkeys(nodes, changed))
            else:
                self.result.unconfirmed += nodes

    def _changed_terms(self, indices: Collection[int], strengths: Sequence[float]) -> list[str] | None:
        """The terms that a nudge changes, or None if that cannot be told."""
        raised = 0
        for strength in strengths:
            if self.reruns >= MAX_RERUNS or not self.baseline.is_steady:
                return None
            losses = self._losses(indices, strength)
            if losses is None:
                raised += 1
                continue
            changed, telling = _effect(self.baseline, losses, partial(self._losses, indices), strength)
            if not self.baseline.is_steady:
                return None
            if changed:
                self.telling_strengths.update(dict.fromkeys(indices, telling))
                return changed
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
            log_answer("the loss raised on a made-up value")
            return None

    def _find_summands(self, indices: Sequence[int]) -> None:
        norms = _norms(self.gradients)
        baseline = Baseline(norms, partial(self._gradient_norms, (), GENTLE))
        for group in self._by_line(indices):
            if self.reruns >= MAX_RERUNS or not any(norms.values()):
                return
            strengths = {self.telling_strengths[index] for index in group} & {GENTLE, LOUD}
            try:
                if strengths and self._keeps_gradients(group, max(strengths), baseline):
                    self.result.additive += [self.graph.escapes[index] for index in group]
            except (Exception, SystemExit):
                log_answer("the loss raised on a made-up value")

    def _keeps_gradients(self, indices: Collection[int], strength: float, baseline: Baseline) -> bool:
        norms, found = _norms(self.gradients), self._gradient_norms(indices, strength)
        room = ROUNDING * max(norms.values())
        if found.keys() != norms.keys() or not all(abs(found[name] - norms[name]) <= room for name in norms):
            return False
        return not _effect(baseline, found, partial(self._gradient_norms, indices), strength)[0]

    def _gradient_norms(self, indices: Collection[int], strength: float) -> dict[str, float]:
        return _norms(self._run(indices, strength).gradients())


def _effect(
    baseline: Baseline, readings: Readings, read: Callable[[float], Readings | None], strength: float
) -> tuple[list[str], float]:
    """What a nudge changed in `readings`, and the strength that showed it. `read` nudges again."""
    may_be_noise = strength in (GENTLE, LOUD) and baseline.is_faint(readings)
    changed = [] if may_be_noise else baseline.changed(readings, partial(read, strength))
    if changed or strength != GENTLE or baseline.is_exactly(readings):
        return changed, strength
    if loud := read(LOUD):
        return _effect(baseline, loud, read, LOUD)
    return baseline.changed(readings, partial(read, strength)), strength


def _norms(gradients: Gradients | None) -> dict[str, float]:
    return {name: value.norm for name, value in (gradients or {}).items() if isinstance(value, Gradient)}
