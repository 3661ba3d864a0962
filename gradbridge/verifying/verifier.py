"""Keeping count of the rules that a loss passes through, choosing which uses to judge, and the findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from gradbridge.analysis.fault import sourced
from gradbridge.contract import custom_rules as contract
from gradbridge.contract.custom_rules import Application, CustomRule, UnverifiableError
from gradbridge.debug import log_answer, log_fallback
from gradbridge.errors import describe_error
from gradbridge.evidence.location import Location
from gradbridge.report import Finding, Step
from gradbridge.toolkit.pause import paused
from gradbridge.wording.catalogue import KINDS

if TYPE_CHECKING:
    from gradbridge.verifying.judging import Outcome

MAX_CHECKS = 6
"""The most checks of one rule, however many layers apply it."""
MAX_REPEATS = 2
"""Of one use, in different steps. Weights that start at 0 or 1 hide many a mistake in the first."""
MAX_RULES = 1000
_KIND = "wrong_gradient"
_SYMPTOMS = ("stop_gradient", "partial_cut", "zeroed", "unreached")
_MAX_NAMES = 3


@dataclass
class _Record:
    """What is known of one rule."""

    rule: CustomRule
    uses: Counter[CustomRule] = field(default_factory=Counter)
    finding: Finding | None = None
    doubts: dict[str, str] = field(default_factory=dict)
    """Why there is no verdict, by input. The first reason is kept, since later steps may hold NaN."""
    judged: set[str] = field(default_factory=set)

    @property
    def is_wrong(self) -> bool:
        return self.finding is not None and self.finding.severity != "note"

    @property
    def doubt(self) -> str | None:
        return next((why for name, why in self.doubts.items() if name not in self.judged), None)


class Verifier(contract.Verifier):
    def __init__(self, enabled: bool, switch: str = "--verify") -> None:
        """`switch` is how the user enables it."""
        self.enabled, self._switch = enabled, switch
        self._records: dict[object, _Record] = {}
        self._pending: dict[CustomRule, Callable[[], Application]] = {}
        self._overlooked: dict[str, None] = {}
        self._is_busy = False

    def wants(self, rule: CustomRule) -> bool:
        record = self._records.get(_identity(rule))
        if self._is_busy or not rule.inputs:
            return False
        if record is None:
            return len(self._records) < MAX_RULES
        has_room = record.uses.total() < MAX_CHECKS and record.uses[rule] < MAX_REPEATS
        return self.enabled and has_room and rule not in self._pending and not record.is_wrong

    def offer(self, rule: CustomRule, application: Callable[[], Application] | None = None) -> None:
        if self.wants(rule):
            record = self._records.setdefault(_identity(rule), _Record(rule))
            if self.enabled and application is not None:
                record.uses[rule] += 1
                self._pending[rule] = application

    def rerunning(self, holders: Sequence[object]) -> AbstractContextManager[object]:
        from gradbridge.verifying.surroundings import undisturbed

        return undisturbed(holders) if holders else nullcontext()

    def overlooked(self, sentence: str) -> None:
        self._overlooked[sentence] = None

    def settle(self, step: int | None = None) -> list[Finding]:
        """Judge what has been offered, outside any gradient call. Returns the findings that are new."""
        if not self._pending or self._is_busy:
            return []
        before, pending, self._pending = self.findings(), self._pending, {}
        self._is_busy = True
        try:
            with paused:
                for rule, application in pending.items():
                    if not (record := self._records[_identity(rule)]).is_wrong:
                        _check(record, rule, application, step)
        finally:
            self._is_busy = False
        return [finding for finding in self.findings() if finding not in before]

    def findings(self) -> list[Finding]:
        return [record.finding for record in self._records.values() if record.finding]

    def merged(self, others: Iterable[Finding]) -> list[Finding]:
        """All findings. An input that a wrong rule leaves out is one fault with the cut that it makes."""
        rest, own = list(others), []
        for finding in self.findings():
            lines = {_line(finding.location), *(_line(step.location) for step in finding.related)} - {None}
            is_cause = finding.severity != "note"
            symptoms = [
                other
                for other in rest
                if is_cause and other.kind in _SYMPTOMS and _line(other.location) in lines
                if other.op in (finding.op, None) or "custom" in other.op.lower()
            ]
            rest = [other for other in rest if other not in symptoms]
            names = dict.fromkeys(name for other in symptoms for name in other.parameters)
            own.append(replace(finding, parameters=tuple(names)))
        return own + rest

    def caveats(self) -> list[str]:
        """Sentences for the summary, on what was verified and what was not."""
        records = list(self._records.values())
        if not self.enabled:
            advice = (
                f"{self._switch} compares {'it' if len(records) == 1 else 'each'} with its forward function."
            )
            count = [f"{_counted(records)} went unverified ({_names(records)}). {advice}"] if records else []
            return [*count, *self._overlooked]
        doubtful = [record for record in records if not record.is_wrong and (record.doubt or not record.uses)]
        right = [record for record in records if record.judged and not record.finding and not record.doubt]
        sentences = [
            f"The rule of {record.rule.name}{_at(record.rule)} could not be verified: "
            f"{record.doubt or 'its inputs were not seen'}."
            for record in doubtful
        ]
        if right:
            sentences.append(f"{_counted(right)} passed verification ({_names(right)}).")
        return [*sentences, *self._overlooked]


def _check(
    record: _Record, rule: CustomRule, application: Callable[[], Application], step: int | None
) -> None:
    from gradbridge.verifying.judging import judge

    try:
        outcomes = judge(application())
    except Exception as error:
        is_explained = isinstance(error, UnverifiableError)
        (log_answer if is_explained else log_fallback)(f"the rule of {rule.name} is not verified")
        why = str(error) if is_explained else f"preparing it raises {describe_error(error)}"
        record.doubts = dict.fromkeys(rule.inputs, why.rstrip(".")) | record.doubts
        return
    for outcome in outcomes:
        names = [rule.inputs[index] for index in outcome.inputs]
        if outcome.kind == "unverified":
            record.doubts = dict.fromkeys(names, outcome.words) | record.doubts
        else:
            record.judged.update(names)
    if wrong := [outcome for outcome in outcomes if outcome.kind == "wrong"]:
        record.finding = _wrong(rule, wrong, step)
    elif record.finding is None and (meant := [each for each in outcomes if each.kind == "intended"]):
        record.finding = _intended(rule, meant[0])


def _wrong(rule: CustomRule, outcomes: Sequence[Outcome], step: int | None) -> Finding:
    kind = KINDS[_KIND]
    ways = [f"The gradient for {_inputs(rule, outcome)} {outcome.words}." for outcome in outcomes]
    detail = " ".join([kind.detail.format(op=rule.name), *ways])
    message = f"the hand-written rule of {rule.name} gives a wrong gradient"
    return replace(_placed(rule, Finding(_KIND, kind.severity, message, kind.hint, detail=detail)), step=step)


def _intended(rule: CustomRule, outcome: Outcome) -> Finding:
    message = f"the hand-written rule of {rule.name} is taken for {outcome.words}"
    detail = f"Its gradient for {_inputs(rule, outcome)} is not the derivative of its forward function."
    return _placed(rule, Finding(_KIND, "note", message, detail=detail))


def _placed(rule: CustomRule, finding: Finding) -> Finding:
    location = rule.location or rule.applied
    is_apart = rule.applied is not None and _line(rule.applied) != _line(location)
    related = (Step(f"{rule.name} is applied", sourced(rule.applied)),) if is_apart else ()
    return replace(finding, location=sourced(location), op=rule.name, related=related)


def _inputs(rule: CustomRule, outcome: Outcome) -> str:
    names = [repr(rule.inputs[index]) for index in outcome.inputs]
    return f"the input {names[0]}" if len(names) == 1 else f"the inputs {names[0]} to {names[-1]}"


def _identity(rule: CustomRule) -> object:
    return rule.name, _line(rule.location or rule.applied)


def _line(location: Location | None) -> tuple[str, int] | None:
    return (location.file, location.line) if location else None


def _at(rule: CustomRule) -> str:
    location = rule.location or rule.applied
    return f" ({location})" if location else ""


def _counted(records: Sequence[_Record]) -> str:
    return f"{len(records)} hand-written gradient rule{'' if len(records) == 1 else 's'}"


def _names(records: Sequence[_Record]) -> str:
    names = list(dict.fromkeys(record.rule.name for record in records))
    return ", ".join(names[:_MAX_NAMES]) + (" and others" if len(names) > _MAX_NAMES else "")
