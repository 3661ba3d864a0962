"""Telling a network that is meant to stay fixed from one that was left out of a gradient call by mistake.

A tape watches every variable that it sees read, so the loss reaches frozen bases, target networks and
perceptual networks too. The script shows what it means by how it treats them.
"""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from gradbridge.plugin import Graph, ancestors, descendants, swallowed
from gradbridge_tensorflow.parameters import identity, named_parameters
from gradbridge_tensorflow.tracing import rules

_COPIES = (rules.READ, "identity", "cast", "reshape", "expand_dims", "squeeze", "transpose")


class Owners:
    """The layers, models and modules that hold each variable. A variable has no reference to them."""

    def __init__(self) -> None:
        self._wrappers: dict[object, weakref.ref[Any]] = {}
        self._owners: dict[object, list[tuple[weakref.ref[Any], frozenset[object]]]] = {}

    def look_for(self, wanted: Iterable[Any]) -> None:
        if not (missing := set(map(identity, wanted)) - self._owners.keys()):
            return
        wrappers, owners = {}, {key: [] for key in missing}  # type: ignore[var-annotated]
        for model in in_memory(tf.Module, getattr(sys.modules.get("keras"), "Layer", tf.Module)):
            with swallowed("listing the variables of a model"):
                held = {identity(value): value for value in named_parameters(model).values()}
                entry = (weakref.ref(model), frozenset(held))
                for key, value in held.items():
                    wrappers[key] = weakref.ref(value)
                    owners.setdefault(key, []).append(entry)
        self._wrappers, self._owners = wrappers, {key: [] for key in self._owners} | owners

    def as_in_model(self, variable: Any) -> Any:
        """A tape knows only the tf.Variable inside a Keras variable."""
        reference = self._wrappers.get(identity(variable))
        wrapper = reference() if reference else None
        return variable if wrapper is None else wrapper

    def of(self, variable: Any) -> list[tuple[Any, frozenset[object]]]:
        """Each owner with the identities of all its variables, the largest first."""
        found = [(model(), keys) for model, keys in self._owners.get(identity(variable), ())]
        return sorted((pair for pair in found if pair[0] is not None), key=lambda pair: -len(pair[1]))

    def is_weight(self, variable: Any) -> bool:
        """Whether a model holds it, other than as the total of a metric."""
        found = self.of(variable)
        return bool(found) and not any(hasattr(model, "update_state") for model, _ in found)

    def is_frozen(self, variable: Any) -> bool:
        return any(getattr(model, "trainable", True) is False for model, _ in self.of(variable))


def in_memory(*bases: type) -> list[Any]:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if any(base in kind.__mro__ for base in bases)}
    return [each for each in objects if type(each) in kinds]


class Intent:
    def __init__(self) -> None:
        self.owners = Owners()
        self._evaluated: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._assignments: dict[object, int] = {}
        self._undecided: dict[str, tuple[object, Collection[object]]] = {}
        self._has_news = False
        self._lock = threading.Lock()

    def evaluated(self, model: Any) -> None:
        """The script calls a model with `training=False` under a tape."""
        self._evaluated[id(model)] = model

    def assigned(self, variable: Any) -> None:
        """The script writes to a variable, other than through an optimizer."""
        key = identity(variable)
        if key not in self._assignments:
            weakref.finalize(variable, self._assignments.pop, key, None).atexit = False
        self._assignments[key] = self._assignments.get(key, 0) + 1
        self._has_news = True

    def fixed(self, others: Mapping[str, Any], sources: Mapping[str, Any], graph: Graph) -> list[str]:
        """Which of `others`, which the loss reaches beside the call's `sources`, are meant to be fixed."""
        trained = set(map(identity, sources.values()))
        networks: dict[int, tuple[Any, list[str]]] = {}
        for name, variable in others.items():
            for model, keys in self.owners.of(variable):
                if keys.isdisjoint(trained):
                    networks.setdefault(id(model), (model, []))[1].append(name)
        with self._lock:
            self._undecided |= {name: (identity(v), trained) for name, v in others.items()}
            self._has_news = True
        # Style transfer, for one, trains an image through a network.
        trains_no_model = not any(map(self.owners.of, sources.values()))
        compared = _applied_to_both_sides(graph, others, sources) if networks else ()
        outermost = {id(owners[0][0]) for owners in map(self.owners.of, others.values()) if owners}
        shapes = _shapes(sources.values())
        twins = (_shapes(others[name] for name in names) == shapes for _, names in networks.values())
        is_target = any(twins) and _is_only_subtracted(graph, others, sources)
        return [
            name
            for key, (model, names) in networks.items()
            if trains_no_model
            or is_target
            or self._evaluated.get(key) is model
            or ((key in outermost or hasattr(model, "fit")) and all(name in compared for name in names))
            for name in names
        ]

    def set_by_hand(self) -> list[str]:
        """Those now known to be copied or loaded. A checkpoint that is loaded into all says nothing."""
        if not (self._has_news and self._undecided):
            return []
        with self._lock:
            self._has_news, counts = False, self._assignments
            found = [
                name
                for name, (key, trained) in self._undecided.items()
                if key in counts and any(counts.get(other, 0) < counts[key] for other in trained)
            ]
            for name in found:
                del self._undecided[name]
        return found


def _operation(graph: Graph, node: int) -> str:
    """Without the function that it is a part of, as in "subtract in huber"."""
    return graph.ops[node].partition(" in ")[0]


def _computed_from(graph: Graph, names: Iterable[str], sources: Callable[[int], Sequence[int]]) -> set[int]:
    starts = [graph.parameters[name] for name in names if name in graph.parameters]
    return descendants(starts, range(len(graph)), sources)


def _shapes(values: Iterable[Any]) -> Counter[str]:
    return Counter(str(tf.TensorShape(value.shape)) for value in values)


def _is_only_subtracted(graph: Graph, others: Collection[str], sources: Collection[str]) -> bool:
    """A target meets the prediction in a difference, and nowhere before."""
    predicted, target = (
        _computed_from(graph, names, graph.inputs.__getitem__) for names in (sources, others)
    )
    target -= predicted
    live = ancestors(graph.terms.values(), graph.inputs.__getitem__) & predicted
    meetings = {_operation(graph, node) for node in live if not target.isdisjoint(graph.inputs[node])}
    return bool(meetings) and meetings <= {"subtract", "squared_difference"}


def _applied_to_both_sides(graph: Graph, others: Collection[str], sources: Collection[str]) -> set[str]:
    """A perceptual network is applied to a prediction, and also to a reference that nothing trains."""
    predicted = _computed_from(graph, sources, graph.sources)
    weights = {graph.parameters[name]: name for name in others}
    sides: dict[str, set[bool]] = {name: set() for name in others}
    for node in sorted(ancestors(graph.terms.values(), graph.sources)):
        for name in [weights[source] for source in graph.sources(node) if source in weights]:
            if _operation(graph, node) in _COPIES:
                weights[node] = name
            else:
                sides[name].add(node in predicted)
    return {name for name, seen in sides.items() if len(seen) == 2}
