"""Whether each parameter's gradient arrives, judged over a run. NaN and Inf are left to `nonfinite`.

    WAITING --a good gradient--> TRAINING --a cut or zeros--> SLIPPING --it lasts--> LOST
                                     ^--------------a good gradient-----------------/

An entry is FAILED from the step in which the framework raised over it.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gradbridge.analysis.assessment import Judgement
from gradbridge.watching.schedule import PATIENCE

# How many observations in a row must show a cut of a parameter that trained before, or zeros.
CUT_STREAK, ZERO_STREAK = 5, 3
# Zeros must also last this many steps, and several times as long as any pause that has ended.
ZERO_STEPS, ZERO_PAUSES = 30, 5
# Where only some steps were seen, so many zeros must be this unlikely for a gradient that comes and goes.
ZERO_CHANCE = 1e-4
# An optimizer shows itself by its first update, so a new parameter is given some time to get one.
UNHELD_STREAK = 10

# Among steps that do not train a parameter, the one that came closest explains it best.
_CLOSENESS = ("frozen", "unknown", "unused", "blocked", "error", "ok", "zero")
_DATA_DEPENDENT = ("unused", "zero")
_HELD_CONSTANT = ("stop_gradient", "not_recorded", "never_read", "discarded")
_IN_NO_OPTIMIZER = "no optimizer holds them either, so this is taken as intended."


class State(enum.Enum):
    WAITING = "no step has trained it"
    TRAINING = "its last gradient was good"
    SLIPPING = "it trained, and has had no gradient for a short while"
    LOST = "it trained, and has had no gradient for long"
    FAILED = "the framework raised over it"


class _Rank(NamedTuple):
    """How well a step explains a parameter that has never trained. Earlier fields count for more."""

    has_path: bool = False
    was_meant_to_train: bool = False
    closeness: int = -1


_UNRANKED = _Rank()


@dataclass
class _Lapse:
    """The steps since a parameter that trained last had a gradient."""

    judgement: Judgement
    first: int
    last: int
    follows_a_gap: bool
    """The steps just before `first` were not seen."""
    observations: int = 0
    seen_before: int = 0
    """The step of the observation before the latest."""
    is_felt: bool = False
    """Pulses show it in each step."""

    @property
    def is_zero(self) -> bool:
        return self.judgement.status == "zero"

    def dated(self, last_good: int) -> Judgement:
        judgement = self.judgement
        if not (self.follows_a_gap and judgement.fault):
            return judgement.dated(self.first)
        aside = f"It began in one of the steps {last_good + 1} to {self.first}."
        return judgement._replace(fault=judgement.fault._replace(step=None, aside=aside))


@dataclass
class Entry:
    best: Judgement
    """Its last good step, or else the step that explains it best."""
    rank: _Rank = _UNRANKED
    pending: Judgement | None = None
    """From a faulty step that no update of this parameter has followed yet."""
    lapse: _Lapse | None = None
    failure: Judgement | None = None
    observations: int = 0
    first_seen: int = 0
    last_good: int = 0
    largest_norm: float = 0.0
    longest_pause: int = 0
    hits: int = 0
    misses: int = 0
    """How many observations had a gradient, and how many had zeros that ended."""
    was_meant_to_train: bool = False
    was_traced: bool = False
    was_retraced: bool = False
    alternates: bool = False
    """It was cut and then trained again, so its cuts are part of a schedule."""

    @property
    def state(self) -> State:
        lapse = self.lapse
        if self.failure:
            return State.FAILED
        if lapse is None:
            return State.TRAINING if self.last_good else State.WAITING
        if lapse.is_zero:
            is_long = self._is_no_pause(lapse.last - lapse.first + 1) and not self._may_be_chance(lapse)
            return State.LOST if is_long and lapse.observations >= ZERO_STREAK else State.SLIPPING
        return State.LOST if lapse.observations >= CUT_STREAK else State.SLIPPING

    @property
    def may_be_lost(self) -> bool:
        """Whether it would be, had the steps since its last gradient all been seen."""
        lapse = self.lapse
        return bool(lapse and self.state is State.SLIPPING and self._is_no_pause(lapse.last - self.last_good))

    def _is_no_pause(self, steps: int) -> bool:
        return steps >= max(ZERO_STEPS, ZERO_PAUSES * self.longest_pause)

    def _may_be_chance(self, lapse: _Lapse) -> bool:
        """Samples may all miss the batches of one task, say. The odds are by Laplace's rule of succession."""
        if not self.misses or lapse.is_felt or lapse.observations > lapse.last - lapse.first:
            return False
        zeros = range(self.misses, self.misses + lapse.observations)
        return math.prod((count + 1) / (count + self.hits + 2) for count in zeros) > ZERO_CHANCE

    def consider(self, judgement: Judgement, meant_to_train: bool) -> None:
        status = judgement.status
        rank = _Rank(
            status in ("ok", "zero"), meant_to_train and status != "frozen", _CLOSENESS.index(status)
        )
        if rank > self.rank or (rank == self.rank and _is_better_placed(judgement, self.best)):
            self.best, self.rank = judgement, rank

    def train(self, judgement: Judgement, step: int) -> None:
        if self.lapse and not self.lapse.is_zero:
            self.alternates = True
        elif self.lapse or not self.last_good:
            paused_from = self.lapse.first if self.lapse else self.first_seen
            self.longest_pause = max(self.longest_pause, step - paused_from)
            waited = (self.observations - 1) * (self.best.status in _DATA_DEPENDENT)
            self.misses += self.lapse.observations if self.lapse else waited
        self.best, self.last_good, self.hits = judgement, step, self.hits + 1
        self.pending = self.lapse = None
        # A compiled step may be measured after a later one has raised.
        if self.failure and self.failure.fault and step >= (self.failure.fault.step or 0):
            self.failure = None
        self.largest_norm = max(self.largest_norm, judgement.gradient.norm if judgement.gradient else 0.0)


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.waiting: set[str] = set()
        """Those that have a fault for now: they have never trained, or have stopped."""
        self.held: set[str] | None = None
        """None until an optimizer is seen."""
        self.fixed: set[str] = set()
        self.inputs: set[str] = set()
        self._step = self._last_pulse = 0
        self._zero_since: dict[str, int] = {}
        self._last_felt: dict[str, int] = {}
        """The latest step whose pulse had a gradient for each."""

    def record(self, step: int, judgements: Mapping[str, Judgement], traced: bool, requested: bool) -> bool:
        """Add one observation. True if it shows new trouble that a trace could explain."""
        self._step, worsened = step, False
        for name, judgement in judgements.items():
            # A model that joins the run late has had no traced step of its own.
            worsened |= not traced and name not in self.entries and judgement.status in ("unknown", "zero")
            entry = self._entry(judgement)
            entry.observations += 1
            if judgement.status != "nonfinite":
                self._settle(name, entry, judgement, traced)
                worsened |= requested and self._intend(name, entry)
        return worsened

    def record_norms(self, step: int, norms: Mapping[str, float]) -> None:
        """The norms of a pulse only date the zeros and cuts that an observation confirms, and end zeros."""
        self._last_pulse = step
        self._last_felt |= {name: step for name, norm in norms.items() if norm}
        for name in [name for name in self._zero_since if norms.get(name, 0.0) != 0]:
            entry = self.entries.get(name)
            pause = step - self._zero_since.pop(name)
            if entry and entry.last_good:
                entry.longest_pause = max(entry.longest_pause, pause)
                if entry.lapse and entry.lapse.is_zero:
                    entry.lapse = None
                    self.waiting.discard(name)
        for name in [name for name, norm in norms.items() if norm == 0]:
            self._zero_since.setdefault(name, step)
            if (entry := self.entries.get(name)) and entry.lapse:
                entry.lapse.last, entry.lapse.is_felt = max(entry.lapse.last, step), True

    def record_failure(self, step: int, judgements: Mapping[str, Judgement]) -> None:
        """The framework raised over these verdicts, so they stand whatever earlier steps showed."""
        for judgement in judgements.values():
            entry = self._entry(judgement)
            if judgement.status not in ("ok", "frozen") or (judgement.fault and judgement.parameter.nature):
                entry.failure = judgement.dated(step)
            elif not entry.last_good:
                entry.consider(judgement, True)

    def hold(self, names: Collection[str], stepped: bool) -> bool:
        """An optimizer holds these. True if its update shows new trouble that a trace could explain."""
        if self.held is None:
            self.held = set()
        self.held.update(names)
        updated = [name for name in names if name in self.entries] if stepped else []
        return any([self._intend(name, self.entries[name]) for name in updated])  # noqa: C419

    def undated(self) -> dict[str, int]:
        """Those whose onset may lie in the unseen steps before this one, with the last that was seen."""
        entries = ((name, self.entries[name]) for name in self.waiting)
        return {
            name: lapse.seen_before
            for name, entry in entries
            if (lapse := entry.lapse) and lapse.last == self._step > lapse.seen_before + 1
            # The sample that began it may have met a pause.
            if lapse.follows_a_gap or (lapse.first < self._step and not lapse.is_felt)
            # A rare gradient, or one that is long gone, would send the search far back at each sample.
            if entry.misses <= entry.hits and lapse.observations <= ZERO_STEPS
        }

    def date(self, name: str, steps: Collection[int], is_onset: bool) -> None:
        """It had no gradient in these steps, of which one has been counted already."""
        if lapse := self.entries[name].lapse:
            lapse.first = min(steps) if is_onset else min(lapse.first, *steps)
            lapse.follows_a_gap &= not is_onset
            lapse.observations += len(steps) - 1

    def date_by(self, onset: Callable[[str], int | None]) -> None:
        """`onset` may know since when one has had no gradient. It speaks for all that were found with it."""
        groups: dict[tuple[int, int], list[str]] = {}
        for name in self.waiting:
            entry = self.entries[name]
            if entry.lapse and entry.lapse.follows_a_gap:
                groups.setdefault((entry.last_good, entry.lapse.first), []).append(name)
        for (last_good, first), names in groups.items():
            # By chance a gradient may leave no mark in one of them, and so seem to have stopped earlier.
            if onsets := [step for step in map(onset, names) if step and last_good < step <= first]:
                for name in names:
                    self.date(name, [max(onsets)], is_onset=True)

    def is_undecided(self, step: int) -> bool:
        """Whether the next steps will show if a parameter trains after all."""
        return any(
            (entry.state is State.WAITING and step < entry.first_seen + PATIENCE)
            or (entry.state is State.SLIPPING and entry.longest_pause < ZERO_STEPS)
            for entry in map(self.entries.__getitem__, self.waiting)
        )

    @property
    def awaits_a_turn(self) -> bool:
        """Whether one optimizer has run while that of an untrained parameter has not, as in a GAN."""
        unseen = (self.held or set()) - self.entries.keys()
        queued = bool(unseen) or any(self._is_queued(name) for name in self.waiting)
        return queued and any(entry.was_meant_to_train for entry in self.entries.values())

    def certain(self, step: int) -> dict[str, Judgement]:
        """The faults that later steps are unlikely to change, once the traced steps are over."""
        entries = ((name, self.entries[name]) for name in self.waiting)
        return {name: self.verdict(name) for name, entry in entries if self._is_certain(name, entry, step)}

    def verdict(self, name: str) -> Judgement:
        """Where the parameter stands now."""
        entry = self.entries[name]
        if entry.failure:
            return entry.failure
        if entry.lapse and entry.state is State.LOST:
            return self._excused(entry.lapse.dated(entry.last_good))
        return self._excused(entry.best)

    def unheld(self, at_least: int = 0) -> list[str]:
        """Those that get a gradient and are in no optimizer, among those observed so often."""
        if self.held is None:
            return []
        unheld = (name for name in self.entries if name not in self.held and name not in self.inputs)
        entries = ((name, self.entries[name]) for name in unheld)
        return [
            name for name, entry in entries if entry.best.fault is None and entry.observations >= at_least
        ]

    def _entry(self, judgement: Judgement) -> Entry:
        name = judgement.parameter.name
        if name not in self.entries:
            # A NaN says nothing on whether the gradient arrives, except that it has a path.
            first = judgement._replace(fault=None) if judgement.status == "nonfinite" else judgement
            self.entries[name] = Entry(first, first_seen=self._step)
        return self.entries[name]

    def _settle(self, name: str, entry: Entry, judgement: Judgement, traced: bool) -> None:
        measured = judgement.gradient is not None
        if measured and judgement.fault is None:
            entry.train(judgement, self._step)
            # A sum that earlier steps have filled hides that this one added nothing.
            if self._last_pulse != self._step:
                self._zero_since.pop(name, None)
            self.waiting.discard(name)
        elif entry.last_good:
            entry.pending = judgement
            if judgement.status == "frozen":
                entry.lapse = None
                self.waiting.discard(name)
        else:
            if traced and not entry.was_traced:  # What was seen without a graph is only a symptom.
                entry.was_traced, entry.rank = True, _UNRANKED
            # Without a graph, a missing or zero gradient must not displace the cut that explains it.
            informative = (
                traced or entry.rank == _UNRANKED or (measured and entry.best.status in ("ok", "frozen"))
            )
            entry.pending = judgement if informative else None
            if informative:
                entry.consider(judgement, False)
            if entry.best.status in ("ok", "frozen"):
                self.waiting.discard(name)
            else:
                self.waiting.add(name)

    def _intend(self, name: str, entry: Entry) -> bool:
        """The last step was meant to train this parameter. True if a trace could explain why it did not."""
        judgement, entry.pending, entry.was_meant_to_train = entry.pending, None, True
        if judgement is None:
            return False
        if not entry.last_good:
            entry.consider(judgement, True)
            return False
        status, lapse = judgement.status, entry.lapse
        if entry.alternates or status not in ("blocked", "error", "unknown", "zero"):
            return False
        if lapse is None and status != "unknown":
            felt = self._last_felt.get(name, 0)
            is_felt = entry.last_good <= felt < self._step
            first = self._zero_since.get(name, felt + 1 if is_felt else self._step)
            follows_a_gap = name not in self._zero_since and not is_felt and entry.last_good < first - 1
            lapse = entry.lapse = _Lapse(judgement, first, self._step, follows_a_gap)
            self.waiting.add(name)
        if lapse is None:
            is_new, entry.was_retraced = not entry.was_retraced, True
            return is_new
        lapse.seen_before = lapse.last if lapse.observations else entry.last_good
        lapse.last, lapse.observations = self._step, lapse.observations + 1
        if status != "unknown" and _is_better_placed(judgement, lapse.judgement):
            lapse.judgement = judgement
        is_rare = entry.longest_pause >= ZERO_STEPS and entry.state is not State.LOST
        return (
            lapse.observations % ZERO_STEPS == ZERO_STREAK and not lapse.judgement.is_placed and not is_rare
        )

    def _is_queued(self, name: str) -> bool:
        """A parameter whose optimizer has not run yet may be cut on purpose."""
        return name in (self.held or ()) and not self.entries[name].was_meant_to_train

    def _is_certain(self, name: str, entry: Entry, step: int) -> bool:
        if entry.lapse:
            is_old = not entry.lapse.is_zero or step >= entry.lapse.first + PATIENCE
            return entry.state is State.LOST and is_old
        had_its_chance = entry.best.status not in _DATA_DEPENDENT and not self._is_queued(name)
        return had_its_chance or step >= entry.first_seen + PATIENCE - 1

    def _excused(self, judgement: Judgement) -> Judgement:
        """A network that is held constant and is in no optimizer, such as a target network, is meant so."""
        fault, name = judgement.fault, judgement.parameter.name
        if (
            fault is None
            or judgement.status == "frozen"
            or judgement.parameter.nature
            or name in (self.held or ())
        ):
            return judgement
        is_held_constant = fault.kind in _HELD_CONSTANT and self.held is not None
        # If every parameter is in evaluation mode, that mode says nothing about which should learn.
        is_fixed = name in self.fixed and not self.fixed >= self.entries.keys()
        if is_held_constant or (is_fixed and judgement.status in ("blocked", "unused", "zero", "unknown")):
            return judgement._replace(fault=fault._replace(benign=True, hint=_IN_NO_OPTIMIZER))
        return judgement


def _is_better_placed(new: Judgement, old: Judgement) -> bool:
    known = [(each.is_placed, bool(each.fault and each.fault.op)) for each in (new, old)]
    return known[0] > known[1]
