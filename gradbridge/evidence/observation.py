"""One gradient computation, as a backend hands it to the analysis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradbridge.evidence.graph import Graph
from gradbridge.evidence.location import Location
from gradbridge.evidence.measurements import Gradients, Health, Parameter
from gradbridge.evidence.weights import Silence, Weight


class Size(NamedTuple):
    norm: float
    zeros: float
    """The share of its values that are exactly 0."""


@dataclass(frozen=True)
class Flow:
    """One forward and backward pass, observed node by node, to find where a zero or a NaN was born.

    The graph may be a fresh one, with loops unrolled. It should hold operations on data too, data as nodes
    with the role "input", and infinite literals as nodes without inputs. The mappings may be lazy.
    """

    graph: Graph
    values: Mapping[int, Health]
    """The forward value of a node, parameters included. One that is left out counts as fine."""
    cotangents: Mapping[int, Health]
    """The whole gradient that arrives at a node. One that is left out got none, or was not observed."""
    contributions: Mapping[tuple[int, int], Health]
    """What a node sends to one input, keyed by (node, input). The default is that input's cotangent."""
    sizes: Mapping[int, Size] = field(default_factory=dict)
    """Of the whole gradient that arrives at a node, parameters included. They place a gradient that
    vanishes or explodes, and dead units. Where they cost extra, give them only while `Monitor.sizing`."""


@dataclass(frozen=True)
class Observation:
    """All that is known about one gradient computation. Whatever was not measured is None."""

    parameters: Sequence[Parameter]
    graph: Graph | None = None
    losses: Mapping[str, float] | None = None
    """By term, named as in the graph."""
    gradients: Gradients | None = None
    flow: Callable[[], Flow | None] | None = None
    """Called at most once, and only if there is something to explain. It may be given without `graph`."""
    caveats: Sequence[str] = ()
    """Sentences for the reader on what limited the precision of this observation."""
    weights: Mapping[str, Weight] | None = None
    """The trainable parameters as this gradient call read them."""
    silence: Mapping[str, Silence] | None = None
    """For the dense gradients that have an axis."""
    scale: float | None = None
    """The factor by which a loss scaler has multiplied `losses` and `gradients`. The core divides by it."""
    location: Location | None = None
    """The gradient call."""
    index: int = 0
    """Which gradient call of a `Replayable` this is, from 0."""
