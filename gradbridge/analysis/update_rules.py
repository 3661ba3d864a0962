"""Is the gradient applied? What the updates were handed, set against what became of the weights."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gradbridge.analysis.fault import Conclusion, Fault, sourced
from gradbridge.analysis.forms import told_lookups
from gradbridge.analysis.motion import Motions
from gradbridge.analysis.updates import Updates
from gradbridge.evidence.events import Action, Handling
from gradbridge.evidence.location import Location, site_of
from gradbridge.evidence.vocabulary import Severity
from gradbridge.report import Step
from gradbridge.wording.names import counted
from gradbridge.wording.updates import REASONS

# How many updates must agree, and how many steps must pass without any.
_UPDATES, _STEPS = 3, 5
_ROUNDED_UPDATES, _CHANGED_SHARE = 8, 0.1
_HALF_PRECISION = ("float16", "bfloat16")
# A limit this small, once the loss scale is divided out, is no clipping that anyone means.
_TINY_LIMIT = 0.01
_LOSSES: tuple[Action, ...] = ("dropped", "left_uncalled")
# The first that is known tells best why no optimizer holds a parameter.
_STORIES: tuple[Action, ...] = (
    "made_in_forward",
    "copied_from_parameter",
    "kept_in_plain_container",
    "made_after_optimizer",
    "replaced",
    "left_out",
)


@dataclass
class Standing:
    """Where the rest of the run stands."""

    steps: int
    motions: Motions
    norms: Mapping[str, float]
    """Of each parameter in good standing: its latest gradient, or 0 if it is only known to have a path."""
    observed: Collection[str]
    held: Collection[str] | None
    inputs: Collection[str]
    sparse: Collection[str]
    """Those of which a step touches only some rows."""
    gradient_calls: Mapping[str, Location]
    is_complete: bool
    """The run has gone on for long enough that what has not happened will not."""
    is_loss_constant: bool
    unchecked: list[str] = field(default_factory=list)
    """Gains a sentence for each suspicion that it is too early to judge."""


class UpdateRules:
    def __init__(self, updates: Updates) -> None:
        self._updates, self._treatments = updates, updates.treatments

    def wrong(self, standing: Standing, lookups: Mapping[str, Location]) -> Iterator[Conclusion]:
        """Updates that change the weights by something other than their gradient."""
        treatments = self._treatments
        stale = [name for name, t in treatments.items() if t.reused >= _UPDATES and name in standing.norms]
        for location, names in _by_place(stale, lambda name: treatments[name].location):
            step = treatments[names[0]].first_reused
            yield Conclusion(Fault("stale_gradient", location=sourced(location), step=step), names)
        swapped = [name for name, treatment in treatments.items() if treatment.source]
        for location, names in _by_place(swapped, lambda name: treatments[name].location):
            yield _conclude("swapped", location, names, name=names[0], source=treatments[names[0]].source)
        for action, names_, location, amount in [
            *self._updates.handlings.values(),
            *self._clipped_by_hand(lookups),
        ]:
            names = [name for name in names_ if name in standing.norms]
            norm = math.hypot(*(standing.norms[name] for name in names))
            is_wrong = {
                "clipped_scaled": amount is not None and amount < min(_TINY_LIMIT, norm),
                "clipped_repeats": amount is not None and abs(amount - 1) > 0.01,
                "unreduced": True,
            }
            if names and is_wrong.get(action):
                found = _conclude(action, location, names, amount=amount)
                related = told_lookups(names, lookups) if action == "clipped_repeats" else ()
                yield found._replace(fault=found.fault._replace(related=related))

    def wasted(self, standing: Standing) -> Iterator[Conclusion]:
        """Most gradients are thrown away, and the updates take the rest."""
        if (unused := self._updates.waste.standing(standing.steps, self._updates.count)) is None:
            return
        read = self._updates.named_by("read")
        names = [n for n in unused.names if n in standing.norms and n in self._treatments and n not in read]
        update, facts = (
            self._updates.update_of(names)[0],
            {"count": self._updates.count, "steps": standing.steps},
        )
        if names and self._updates.count > 1:
            found = _conclude("wasted", unused.location or update, names, "warning", **facts)
            related = (Step("the update is made", sourced(update)),) if unused.location and update else ()
            yield found._replace(fault=found.fault._replace(related=related))
        elif names and standing.is_complete:
            yield _conclude("steps_once", update, names, None, **facts)

    def lost(self, standing: Standing) -> list[Conclusion]:
        """Weights that stay put for a reason that was seen. Each is in one conclusion at most."""
        still = self._still(standing)
        found: list[Conclusion] = []
        for rule in (
            self._dropped,
            self._without_gradient,
            self._never_stepped,
            self._without_rate,
            self._undone,
            self._rounded,
        ):
            found += rule(standing, still)
            explained = {name for conclusion in found for name in conclusion.parameters}
            still = [name for name in still if name not in explained]
        return found

    def lost_somehow(self, standing: Standing, explained: Collection[str]) -> Iterator[Conclusion]:
        """Updates were made, and no weight ever changed."""
        still = [name for name in self._still(standing) if self._updates_seen(name, standing) >= _STEPS]
        still = [name for name in still if not self._updates.is_named_by("overwritten", name)]
        nothing_moves = not standing.motions.have_moved()
        if still and nothing_moves and not explained and self._is_due(standing, "No weight has changed"):
            yield _conclude(
                "unchanged",
                self._updates.update_of(still)[0] or first_place(still, standing.gradient_calls),
                still,
                count=self._updates.count,
            )

    def unheld(
        self, names: Sequence[str], motions: Motions, holds_twins: bool
    ) -> tuple[list[Conclusion], list[str]]:
        """The stories of parameters that no optimizer holds, and those that have none.

        `holds_twins` says that an optimizer holds unused parameters of just these shapes.
        """
        remade, newcomers = (
            self._updates.named_by("made_in_forward"),
            self._updates.named_by("made_after_optimizer"),
        )

        def is_updated_by_hand(name: str) -> bool:
            # A newcomer may have the name, and so the past, of the layer that it replaced.
            has_moved = motions.have_moved([name]) and (name not in newcomers or motions[name].is_moving)
            return has_moved and name not in remade

        names = [name for name in names if not is_updated_by_hand(name)]
        found = []
        for action in _STORIES:
            told = {name: handling.location for name, handling in self._updates.named_by(action).items()}
            for location, group in _by_place(filter(told.__contains__, names), told.get):
                found.append(self._with_optimizer(_conclude(action, location, group)))
            names = [name for name in names if name not in told]
        if names and holds_twins:
            return [*found, _conclude("copied", self._updates.optimizer_of(names), names)], []
        return found, list(names)

    def _clipped_by_hand(self, lookups: Mapping[str, Location]) -> Iterator[Handling]:
        reads, told = self._updates.named_by("read_repeats"), self._updates.named_by("clipped_repeats")
        places = {**lookups, **{name: read.location for name, read in reads.items()}}
        for place, names in _by_place(
            (name for name in self._updates.clipping.found if name not in told), places.get
        ):
            yield Handling("clipped_repeats", names, place, self._updates.clipping.found[names[0]])

    def _still(self, standing: Standing) -> list[str]:
        meant = {*standing.inputs, *self._updates.named_by("masked")}
        still = (name for name, motion in standing.motions.items() if motion.is_still)
        return [name for name in still if name in standing.norms and name not in meant]

    def _updates_seen(self, name: str, standing: Standing) -> int:
        motion = standing.motions[name]
        return motion.updates - motion.first_updates if name in self._treatments else 0

    def _dropped(self, standing: Standing, still: Sequence[str]) -> Iterator[Conclusion]:
        for action in _LOSSES if standing.steps >= _UPDATES or not standing.steps else ():
            told = {name: handling.location for name, handling in self._updates.named_by(action).items()}
            for location, group in _by_place(filter(told.__contains__, still), told.get):
                yield _conclude(action, location, group)

    def _without_gradient(self, standing: Standing, still: Sequence[str]) -> Iterator[Conclusion]:
        treatments, cleared = self._treatments, self._updates.named_by("cleared")
        empty = [name for name, t in treatments.items() if t.updates >= _UPDATES and not t.had_gradient]
        # Weight decay moves a weight whose gradient has been set to zero.
        wiped = [name for name in empty if name in cleared and name in standing.norms]
        for location, names in _by_place(wiped, lambda name: cleared[name].location):
            # Dropping the gradients of chosen layers is a way to freeze them.
            is_chosen = all(treatments[name].is_left_out for name in names)
            yield _conclude("cleared", location, names, "note" if is_chosen else None)
        unexplained = {*still, *(name for name in empty if name not in standing.observed)} - {*wiped}
        for location, names in _by_place(treatments, lambda name: treatments[name].location):
            # One unused head among many parameters is the first question's business.
            names = [name for name in names if not treatments[name].parameter.frozen]
            if names and unexplained.issuperset(names) and set(empty).issuperset(names):
                reason = "emptied" if any(name in standing.observed for name in names) else "no_gradient_call"
                if not standing.steps or self._is_due(standing, "An optimizer has been handed no gradient"):
                    yield _conclude(reason, location, names)

    def _never_stepped(self, standing: Standing, still: Sequence[str]) -> Iterator[Conclusion]:
        is_made = any(action == "optimizer_made" for action, _ in self._updates.handlings)
        if (standing.held is None and not is_made) or (self._updates.count and not self._treatments):
            return
        # Some optimizers learn their parameters only from their first update.
        held = standing.held or (() if self._updates.count else still)
        excused = {*self._treatments, *self._updates.named_by("read")}
        names = [name for name in still if name in held and name not in excused]
        if names and self._is_due(standing, "No optimizer has updated the weights", standing.steps >= _STEPS):
            steps = counted(standing.steps, "gradient call")
            call = first_place(names, standing.gradient_calls)
            yield self._with_optimizer(_conclude("never_steps", call, names, steps=steps))

    def _without_rate(self, standing: Standing, still: Sequence[str]) -> Iterator[Conclusion]:
        treatments = self._treatments
        idle = [n for n in still if n in treatments and treatments[n].rate == treatments[n].largest_rate == 0]
        others_learn = standing.motions.have_moved()
        for location, names in _by_place(idle, lambda name: treatments[name].location):
            if others_learn:
                yield _conclude("no_rate", location, names, "note")
            elif self._is_due(
                standing, "The learning rate has been 0", treatments[names[0]].updates >= _UPDATES
            ):
                yield _conclude("no_rate", location, names)

    def _rounded(self, standing: Standing, _: Sequence[str]) -> Iterator[Conclusion]:
        dropped = self._updates.named_by("dropped")
        treatments = {
            name: treatment
            for name, treatment in self._treatments.items()
            if treatment.had_gradient and (treatment.rate is None or treatment.largest_rate > 0)
            if name in standing.norms and name in standing.motions and name not in standing.sparse
            if self._updates_seen(name, standing) >= _ROUNDED_UPDATES and name not in dropped
        }
        shares = {name: standing.motions[name].changed_share for name in treatments}
        half = [name for name in treatments if treatments[name].parameter.dtype in _HALF_PRECISION]
        if names := [name for name in half if shares[name] < _CHANGED_SHARE]:
            treatment, typical = treatments[names[0]], statistics.median(shares.values())
            severity: Severity = "warning" if typical < _CHANGED_SHARE else "note"
            is_warming_up = treatment.rate is None or treatment.is_rate_rising
            if not is_warming_up or self._is_due(standing, "Rounding has swallowed most updates"):
                share = statistics.mean(shares[name] for name in names)
                facts = {"dtype": treatment.parameter.dtype, "share": share, "count": self._updates.count}
                yield _conclude("rounded", treatment.location, names, severity, **facts)

    def _undone(self, standing: Standing, _: Sequence[str]) -> Iterator[Conclusion]:
        """With batches that change, this may be adaptation to each by itself."""
        motions, overwritten = standing.motions, self._updates.named_by("overwritten")
        if any(0 < motion.first_moved_by <= standing.steps for motion in motions.values()):
            return
        names = [
            name
            for name in standing.norms
            if name in motions and (name in overwritten or motions[name].has_moved)
        ]
        names = [n for n in names if n in self._treatments and motions[n].updates_at_rest >= _STEPS]
        update, rate = self._updates.update_of(names)
        if names and rate != 0 and self._is_due(standing, "No update has lasted"):
            location = overwritten[names[0]].location if names[0] in overwritten else update
            yield _conclude(
                "undone",
                location,
                names,
                None if standing.is_loss_constant else "note",
                count=self._updates.count,
            )

    def _is_due(self, standing: Standing, suspicion: str, has_lasted: bool = True) -> bool:
        if not (standing.is_complete and has_lasted):
            standing.unchecked.append(
                f"{suspicion} so far. Whether that lasts was not checked: it is too early."
            )
        return standing.is_complete and has_lasted

    def _with_optimizer(self, conclusion: Conclusion) -> Conclusion:
        location = self._updates.optimizer_of(conclusion.parameters)
        related = (Step("the optimizer is made", location),) if location else ()
        return conclusion._replace(fault=conclusion.fault._replace(related=related))


def first_place(names: Iterable[str], places: Mapping[str, Location]) -> Location | None:
    return next((places[name] for name in names if name in places), None)


def _by_place(
    names: Iterable[str], place: Callable[[str], Location | None]
) -> list[tuple[Location | None, list[str]]]:
    groups: dict[object, list[str]] = {}
    for name in names:
        groups.setdefault(site_of(place(name)), []).append(name)
    return [(place(group[0]), group) for group in groups.values()]


def _conclude(
    reason: str,
    location: Location | None,
    names: Sequence[str],
    severity: Severity | None = None,
    **facts: object,
) -> Conclusion:
    kind, detail, hint = REASONS[reason]
    return Conclusion(Fault(kind, None, sourced(location), detail.format(**facts), hint), names, severity)
