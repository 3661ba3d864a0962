"""What the updates of a run were handed, and what the script did with weights and gradients."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gradbridge.analysis.fault import sourced
from gradbridge.analysis.repeats import HandClipping
from gradbridge.analysis.waste import Waste
from gradbridge.evidence.events import Action, Handling, Update
from gradbridge.evidence.location import Location, site_of
from gradbridge.evidence.measurements import Parameter

_REUSED_SHARE = 0.3
_MAX_HANDLINGS = 200


@dataclass
class Treatment:
    """What the inspected updates of one parameter have had in common."""

    parameter: Parameter
    location: Location | None = None
    updates: int = 0
    had_gradient: bool = False
    is_left_out: bool = False
    """It had no gradient in an update that gave one to others."""
    reused: int = 0
    """How many of the updates since `first_reused` were handed an old gradient."""
    since_reused: int = 0
    first_reused: int = 0
    rate: float | None = None
    largest_rate: float = 0.0
    is_rate_rising: bool = False
    source: str | None = None

    def count_reuse(self, step: int, is_reused: bool) -> None:
        """Clearing once an epoch leaves some updates fresh, so the count ends only when most are."""
        if not self.reused:
            self.first_reused, self.since_reused = step, 0
        self.reused, self.since_reused = self.reused + is_reused, self.since_reused + 1
        if self.reused < _REUSED_SHARE * self.since_reused:
            self.reused = 0


class Updates:
    def __init__(self) -> None:
        self.count = 0
        self.supplied: set[str] = set()
        """Those that an update was seen to have a gradient for, wherever it came from."""
        self.treatments: dict[str, Treatment] = {}
        self.handlings: dict[tuple[Action, object], Handling] = {}
        self._latest: Treatment | None = None
        self.clipping, self.waste = HandClipping(), Waste()

    def record(self, step: int, update: Update) -> None:
        without_gradient, reused = set(update.without_gradient), set(update.reused)
        names = {parameter.name for parameter in update.parameters}
        self.supplied.update(update.with_gradient)
        is_selective = not names <= without_gradient
        self.clipping.update(step, update.norms)
        for parameter in update.parameters:
            name = parameter.name
            treatment = self._latest = self.treatments.setdefault(name, Treatment(parameter))
            treatment.parameter, treatment.location = parameter, update.location or treatment.location
            treatment.updates += 1
            treatment.had_gradient |= name not in without_gradient
            treatment.is_left_out = is_selective and name in without_gradient
            treatment.count_reuse(step, name in reused)
            if (rate := update.rates.get(name)) is not None:
                treatment.is_rate_rising = treatment.rate is not None and abs(rate) > treatment.rate
                treatment.rate, treatment.largest_rate = abs(rate), max(treatment.largest_rate, abs(rate))
            # A gradient from outside the update is meant, as in meta-learning or with master weights.
            source = update.sources.get(name)
            treatment.source = source if source != name and source in names else None

    def handled(self, handling: Handling) -> None:
        if handling.action == "unused":
            self.waste.record_unused(handling)
        key = handling.action, site_of(handling.location)
        earlier = self.handlings.get(key)
        if earlier or len(self.handlings) < _MAX_HANDLINGS:
            names = dict.fromkeys([*(earlier.names if earlier else ()), *handling.names])
            self.handlings[key] = handling._replace(names=names)

    def named_by(self, action: Action) -> dict[str, Handling]:
        handlings = reversed([each for each in self.handlings.values() if each.action == action])
        return {name: handling for handling in handlings for name in handling.names}

    def is_named_by(self, action: Action, name: str) -> bool:
        return any(each.action == action and name in each.names for each in self.handlings.values())

    def update_of(self, names: Iterable[str]) -> tuple[Location | None, float | None]:
        """The line and the learning rate of the update of these parameters, or else of the latest."""
        treatment = next((self.treatments[name] for name in names if name in self.treatments), self._latest)
        return (treatment.location, treatment.rate) if treatment else (None, None)

    def awaiting_a_turn(self, held: Iterable[str]) -> set[str]:
        """Those whose optimizer has not run yet, while another has."""
        return set(held) - self.treatments.keys() if self.treatments else set()

    def optimizer_of(self, names: Collection[str]) -> Location | None:
        """The line that makes the optimizer for these parameters, unless there are several to choose from."""
        made = [each for each in self.handlings.values() if each.action == "optimizer_made" and each.location]
        own = [each for each in made if not set(each.names).isdisjoint(names)] or made
        return sourced(own[0].location) if len(own) == 1 else None
