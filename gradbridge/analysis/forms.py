"""Sparse and ragged gradients: the lookups that make them so, and the exceptions that they cause."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gradbridge.analysis.fault import Conclusion, Fault, sourced
from gradbridge.evidence.events import Refusal
from gradbridge.evidence.graph import Graph
from gradbridge.evidence.location import Location, site_of
from gradbridge.evidence.measurements import Parameter
from gradbridge.evidence.vocabulary import Form
from gradbridge.report import Step

# A read, a cast and a copy may lie between a table and its lookup.
_MAX_DISTANCE = 6
_MAX_TOLD = 3


def lookups_in(graph: Graph) -> dict[str, Location]:
    """For each parameter whose rows are looked up, the first of the lookups that are nearest to it."""
    names = {node: name for name, node in graph.parameters.items()}
    lookups = sorted(node for node, role in graph.roles.items() if role == "lookup")
    front = {node: place for node in lookups if (place := graph.locations[node])}
    found: dict[str, Location] = {}
    for _ in range(_MAX_DISTANCE):
        front = {source: place for node, place in reversed(front.items()) for source in graph.inputs[node]}
        front = dict(reversed(front.items()))
        found = {names[node]: place.with_source() for node, place in front.items() if node in names} | found
    return found


def told_lookups(names: Iterable[str], lookups: Mapping[str, Location]) -> tuple[Step, ...]:
    places = {site_of(lookups[name]): lookups[name] for name in names if name in lookups}
    return tuple(Step("the gradient is made sparse by the lookup", p) for p in places.values())[:_MAX_TOLD]


class Forms:
    """Which gradients of a run have come in another form than dense."""

    def __init__(self) -> None:
        self.irregular: dict[str, tuple[Parameter, Form]] = {}
        self.lookups: dict[str, Location] = {}
        self.refused: Conclusion | None = None

    def record(self, parameter: Parameter, form: Form) -> None:
        if form != "dense":
            self.irregular[parameter.name] = parameter, form

    def blame(self, refusal: Refusal, error: str) -> None:
        """A sparse value that has the shape of no sparse gradient is something else, such as an input."""
        names = [
            name
            for name, (parameter, form) in self.irregular.items()
            if form == refusal.form
            if not refusal.shapes or any(_fits(shape, parameter.shape) for shape in refusal.shapes)
        ]
        if names:
            sentence = (refusal.message or error).partition(". ")[0].rstrip(". ")
            detail = f"The gradient is {refusal.form}, and this line raises {sentence}."
            fault = Fault("not_dense", location=sourced(refusal.location), detail=detail)
            self.refused = Conclusion(fault._replace(related=told_lookups(names, self.lookups)), names)


def _fits(first: tuple[int | None, ...], second: tuple[int | None, ...]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)
