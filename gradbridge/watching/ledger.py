"""Judging a run instead of one call. It keeps one entry for each parameter, however many steps there are."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from gradbridge.analysis.assessment import Assessment, Judgement, connection_of
from gradbridge.analysis.fault import Fault
from gradbridge.analysis.terms import HiddenCut
from gradbridge.report import Finding

# How many observations in a row must show a NaN, or a cut of a parameter that trained before.
NAN_STREAK = 3
SCALED_NAN_STREAK = 30
LOST_STREAK = 5
# An optimizer shows itself by its first update, so a new parameter is given some time to get one.
UNHELD_STREAK = 10

# Among steps that do not train a parameter, the one that came closest explains it best.
_CLOSENESS = ("frozen", "unknown", "unused", "blocked", "error", "ok", "zero")
_DATA_DEPENDENT = ("unused", "zero")
_HELD_CONSTANT = ("stop_gradient", "not_recorded", "never_read", "discarded")
_IN_NO_OPTIMIZER = "no optimizer holds them either, so this is taken as intended."


@dataclass
class _Relapse:
    """A fault that only a later healthy step can clear."""

    judgement: Judgement
    needed: int
    streak: int = 0


@dataclass
class _Entry:
    best: Judgement
    merit: tuple[bool, bool, int] = (False, False, -1)
    latest: Judgement | None = None
    """From a step that was not yet followed by an update of this parameter."""
    observations: int = 0
    trained: bool = False
    intended: bool = False
    """Some step was meant to train it."""
    relapse: _Relapse | None = None
    traced: bool = False
    retraced: bool = False
    alternates: bool = False
    """It was cut and then trained again, so its cuts are part of a schedule."""

    def consider(self, judgement: Judgement, intended: bool) -> None:
        status = judgement.status
        merit = (status in ("ok", "zero"), intended and status != "frozen", _CLOSENESS.index(status))
        if merit > self.merit or (merit == self.merit and _is_better_placed(judgement, self.best)):
            self.best, self.merit = judgement, merit


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[str, _Entry] = {}
        self.waiting: set[str] = set()
        self.mismatches: dict[tuple[str, ...], Finding] = {}
        self._held: set[str] | None = None
        self.fixed: set[str] = set()
        self.inputs: set[str] = set()
        self.spoiled: set[str] = set()
        self._losses: dict[str, float] = {}
        self._loss_fault: Fault | None = None
        self._dead_terms: dict[object, HiddenCut] = {}
        self._partial_cuts: dict[object, HiddenCut] = {}
        self._caveats: dict[str, None] = {}
        self._measured = False

    def record(self, assessment: Assessment, *, traced: bool, requested: bool, scaled: bool) -> bool:
        """Add one observation. True if it shows new trouble that a trace could explain."""
        self._measured |= not assessment.structural
        self._caveats.update(dict.fromkeys(assessment.caveats))
        for kept, cuts in (
            (self._dead_terms, assessment.dead_terms),
            (self._partial_cuts, assessment.partial_cuts),
        ):
            kept.update({(cut.fault.identity, cut.term): cut for cut in cuts})
        # Once a NaN has reached the weights it spreads to every gradient. Only its first place is the fault.
        explained = any(self._relapse_location(name) for name in self.spoiled)
        overflow = scaled and assessment.loss_fault is None
        worsened = False
        for name, judgement in assessment.judgements.items():
            # A model that joins the run late has had no traced step of its own.
            worsened |= not traced and name not in self.entries and judgement.status in ("unknown", "zero")
            entry = self.entries.get(name) or self.entries.setdefault(name, _Entry(judgement))
            entry.observations += 1
            if judgement.status == "nonfinite":
                worsened |= self._spoil(name, entry, judgement, explained, scaled) and not overflow
                continue
            self._settle(name, entry, judgement, traced)
            if requested:
                worsened |= self._intend(name, entry)
        if assessment.losses and not (explained and self.spoiled):
            self._losses, self._loss_fault = assessment.losses, self._first_placed(assessment.loss_fault)
        return worsened

    def record_failure(self, assessment: Assessment) -> None:
        """The framework raised over these verdicts, so they stand whatever earlier steps showed."""
        for name, judgement in assessment.judgements.items():
            entry = self.entries.setdefault(name, _Entry(judgement))
            if judgement.status not in ("ok", "frozen"):
                entry.relapse = _Relapse(judgement, needed=0)
            elif not entry.trained:
                entry.consider(judgement, True)
        self._caveats.update(dict.fromkeys(assessment.caveats))

    def hold(self, names: Collection[str], stepped: bool) -> bool:
        """An optimizer holds these. True if its update shows new trouble that a trace could explain."""
        if self._held is None:
            self._held = set()
        self._held.update(names)
        updated = [name for name in names if name in self.entries] if stepped else []
        return any([self._intend(name, self.entries[name]) for name in updated])  # noqa: C419

    @property
    def has_open_relapse(self) -> bool:
        """Whether the next steps will decide if a NaN or a cut was a passing one."""
        relapses = (self.entries[name].relapse for name in self.spoiled | self.waiting)
        return any(relapse and relapse.streak < relapse.needed for relapse in relapses)

    @property
    def awaits_a_turn(self) -> bool:
        """Whether one optimizer has run while that of an untrained parameter has not, as in a GAN."""
        unseen = (self._held or set()) - self.entries.keys()
        queued = bool(unseen) or any(self._is_queued(name) for name in self.waiting)
        return queued and any(entry.intended for entry in self.entries.values())

    def known(self, window_over: bool, patience_over: bool) -> Assessment | None:
        """The problems that later steps are unlikely to change, or None if there is none."""
        sure = {}
        for name in self.spoiled | self.waiting:
            entry = self.entries[name]
            if entry.relapse:
                if entry.relapse.streak >= entry.relapse.needed:
                    sure[name] = entry.relapse.judgement
            elif patience_over or (window_over and self._had_its_chance(name)):
                sure[name] = self._excused(entry.best)
        unheld = [n for n in self._unheld() if window_over and self.entries[n].observations >= UNHELD_STREAK]
        if not sure and not unheld and not (window_over and self._dead_terms):
            return None
        judgements = {name: sure.get(name, e.best._replace(fault=None)) for name, e in self.entries.items()}
        return Assessment(
            judgements,
            losses=self._losses,
            loss_fault=self._loss_fault if self.spoiled & sure.keys() else None,
            dead_terms=list(self._dead_terms.values()) if window_over else [],
            unheld=unheld,
            fixed=self.fixed,
        )

    def final(self) -> Assessment:
        judgements = {name: self._final_judgement(entry) for name, entry in self.entries.items()}
        spoiled = any(judgement.status == "nonfinite" for judgement in judgements.values())
        healthy = {name for name, judgement in judgements.items() if judgement.fault is None}
        return Assessment(
            judgements,
            losses=self._losses,
            loss_fault=self._loss_fault if spoiled or not self.spoiled else None,
            connectivity={"total": {name: connection_of(j) for name, j in judgements.items()}},
            dead_terms=list(self._dead_terms.values()),
            partial_cuts=[cut for cut in self._partial_cuts.values() if healthy.issuperset(cut.parameters)],
            unheld=self._unheld(),
            fixed=self.fixed,
            structural=not self._measured,
            caveats=list(self._caveats),
        )

    def _final_judgement(self, entry: _Entry) -> Judgement:
        relapse = entry.relapse
        if relapse is None:
            return self._excused(entry.best)
        # The run may end before a streak is complete. One NaN in its last step may have been skipped.
        unscaled_nan = relapse.needed == NAN_STREAK and (relapse.streak > 1 or self._loss_fault is not None)
        stands = not entry.trained or relapse.streak >= relapse.needed or unscaled_nan
        return relapse.judgement if stands else entry.best

    def _excused(self, judgement: Judgement) -> Judgement:
        """A network that is held constant and is in no optimizer, such as a target network, is meant so."""
        fault, name = judgement.fault, judgement.parameter.name
        if fault is None or judgement.status == "frozen" or name in (self._held or ()):
            return judgement
        is_held_constant = fault.kind in _HELD_CONSTANT and self._held is not None
        # If every parameter is in evaluation mode, that mode says nothing about which should learn.
        is_fixed = name in self.fixed and not self.fixed >= self.entries.keys()
        if is_held_constant or (is_fixed and judgement.status in ("blocked", "unused", "zero", "unknown")):
            return judgement._replace(fault=fault._replace(benign=True, hint=_IN_NO_OPTIMIZER))
        return judgement

    def _spoil(self, name: str, entry: _Entry, judgement: Judgement, explained: bool, scaled: bool) -> bool:
        entry.latest = None
        is_new = name not in self.spoiled
        if is_new and explained and entry.best.status != "nonfinite":
            return False
        if is_new or entry.relapse is None:
            self.spoiled.add(name)
            entry.relapse = _Relapse(judgement, SCALED_NAN_STREAK if scaled else NAN_STREAK)
        elif _is_better_placed(judgement, entry.relapse.judgement):
            entry.relapse.judgement = judgement
        entry.relapse.streak += 1
        return is_new

    def _settle(self, name: str, entry: _Entry, judgement: Judgement, traced: bool) -> None:
        measured = judgement.gradient is not None
        if measured and name in self.spoiled:
            self.spoiled.remove(name)
            entry.relapse = None
        if measured and judgement.fault is None:
            entry.alternates |= entry.relapse is not None
            entry.best, entry.trained, entry.latest, entry.relapse = judgement, True, None, None
            self.waiting.discard(name)
            return
        if traced and not entry.traced:  # What was seen without a graph is only a symptom.
            entry.traced, entry.merit = True, (False, False, -1)
        # Without a graph, a missing or zero gradient must not displace the cut that explains it.
        informative = traced or entry.merit[2] < 0 or (measured and entry.best.status in ("ok", "frozen"))
        entry.latest = judgement if informative or entry.trained else None
        if not entry.trained:
            if informative:
                entry.consider(judgement, False)
            if entry.best.status in ("ok", "frozen"):
                self.waiting.discard(name)
            else:
                self.waiting.add(name)

    def _intend(self, name: str, entry: _Entry) -> bool:
        """The last step was meant to train this parameter. True if it has newly lost its gradient."""
        latest, entry.latest, entry.intended = entry.latest, None, True
        if latest is None:
            return False
        if not entry.trained:
            entry.consider(latest, True)
            return False
        if entry.alternates or name in self.spoiled:
            return False
        if latest.status in ("blocked", "error"):
            entry.relapse = entry.relapse or _Relapse(latest, LOST_STREAK)
            self.waiting.add(name)
        if latest.status not in ("blocked", "error", "unknown", "zero"):
            return False
        if entry.relapse:
            entry.relapse.streak += 1
            return False
        is_new, entry.retraced = not entry.retraced, True
        return is_new

    def _is_queued(self, name: str) -> bool:
        """A parameter whose optimizer has not run yet may be cut on purpose."""
        return name in (self._held or ()) and not self.entries[name].intended

    def _had_its_chance(self, name: str) -> bool:
        return self.entries[name].best.status not in _DATA_DEPENDENT and not self._is_queued(name)

    def _unheld(self) -> list[str]:
        reached = (name for name, entry in self.entries.items() if entry.best.fault is None)
        unheld = (name for name in reached if name not in self.inputs)
        return [] if self._held is None else [name for name in unheld if name not in self._held]

    def _relapse_location(self, name: str) -> bool:
        relapse = self.entries[name].relapse
        return bool(relapse and _is_placed(relapse.judgement.fault))

    def _first_placed(self, fault: Fault | None) -> Fault | None:
        was_nonfinite = not all(map(math.isfinite, self._losses.values()))
        return self._loss_fault if fault and was_nonfinite and _is_placed(self._loss_fault) else fault


def _is_placed(fault: Fault | None) -> bool:
    return fault is not None and fault.location is not None


def _is_better_placed(new: Judgement, old: Judgement) -> bool:
    return _is_placed(new.fault) and not _is_placed(old.fault)
