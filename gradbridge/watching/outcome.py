"""From the record of a run to one assessment, in which each fault is told once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from gradbridge.analysis.assessment import Assessment, Judgement, connection_of
from gradbridge.analysis.fault import Conclusion, Fault, sourced
from gradbridge.analysis.trends import Explosion
from gradbridge.analysis.update_rules import Standing, UpdateRules, first_place
from gradbridge.evidence.vocabulary import TOTAL
from gradbridge.watching.ledger import UNHELD_STREAK, State
from gradbridge.watching.nan_verdict import add_nan_verdict
from gradbridge.watching.record import Record
from gradbridge.watching.schedule import LONG_RUN, LONGEST_ACCUMULATION, PATIENCE
from gradbridge.wording.names import abridged, in_natural_order

_SPARED = "they belong to a library's module that runs without them, so this is taken as intended."


def so_far(record: Record, step: int) -> Assessment | None:
    """The problems that later steps are unlikely to change, or None if there is none."""
    is_settled = record.schedule.is_tracing_over(step)
    sure = {name: _standing(record, name) for name in record.ledger.certain(step)} if is_settled else {}
    entries = record.ledger.entries
    result = Assessment(
        {name: sure.get(name, entry.best._replace(fault=None)) for name, entry in entries.items()}
    )
    if is_settled:
        result.dead_terms = list(record.dead_terms.values())
    is_hopeless = step >= LONGEST_ACCUMULATION and not any(m.has_moved for m in record.motions.values())
    if not (record.episodes.wants_a_trace and record.schedule.traces(step + 1)):
        _conclude(
            record,
            result,
            step,
            record.ledger.unheld(UNHELD_STREAK) if is_settled else [],
            False,
            is_hopeless,
        )
    has_fault = any(judgement.fault for judgement in result.judgements.values())
    return (
        result
        if has_fault or result.loss_fault or result.dead_terms or result.unheld or result.conclusions
        else None
    )


def final(record: Record, step: int, is_complete: bool) -> Assessment:
    """`is_complete` is false if the run was ended before it could show what it does in the long run."""
    result = Assessment(
        {name: _standing(record, name) for name in record.ledger.entries},
        dead_terms=list(record.dead_terms.values()),
        structural=not record.samples,
        caveats=[*record.caveats, *_open_questions(record)],
    )
    _conclude(record, result, step, record.ledger.unheld(), True, is_complete or step >= LONG_RUN)
    if record.died_for_want_of_gradient:
        _blame_requests(record, result, step)
    result.lookups = record.forms.lookups
    if refused := record.forms.refused:
        result.conclusions.append(refused)
        for name in refused.parameters:  # The script may have raised while its first step was being compiled.
            result.judgements.setdefault(name, Judgement(record.forms.irregular[name][0], None))
    healthy = {name for name, judgement in result.judgements.items() if judgement.fault is None}
    result.partial_cuts = [cut for cut in record.partial_cuts.values() if healthy.issuperset(cut.parameters)]
    result.connectivity = {TOTAL: {name: connection_of(j) for name, j in result.judgements.items()}}
    return result


def _open_questions(record: Record) -> list[str]:
    entries = record.ledger.entries
    names = in_natural_order(name for name in record.ledger.waiting if entries[name].may_be_lost)
    if not names:
        return []
    last_good = max(entries[name].last_good for name in names)
    return [
        f"No gradient was seen for {abridged(names)} after step {last_good:,}. Whether that lasts was not "
        "checked: too few samples followed."
    ]


def _blame_requests(record: Record, result: Assessment, step: int) -> None:
    """Asking for a gradient that cannot exist is only a note, unless the script dies of it at once."""
    groups: dict[Fault, list[str]] = {}
    for name, (parameter, fault, _) in result.judgements.items():
        if parameter.nature and fault and step <= record.ledger.entries[name].first_seen + 1:
            groups.setdefault(fault._replace(benign=False, step=None), []).append(name)
    result.conclusions += [Conclusion(fault, names, "error") for fault, names in groups.items()]
    result.unlisted = {*result.unlisted, *(name for names in groups.values() for name in names)}


def _standing(record: Record, name: str) -> Judgement:
    judgement, entry = record.ledger.verdict(name), record.ledger.entries[name]
    if entry.state is State.LOST and judgement.fault and judgement.status == "zero":
        last_norm = entry.best.gradient.norm if entry.best.gradient else 0.0
        others_learn = len(record.ledger.waiting) < sum(
            bool(e.last_good) for e in record.ledger.entries.values()
        )
        is_at_minimum = record.trends.is_at_minimum(
            judgement.fault, last_norm, entry.largest_norm, others_learn
        )
        # An input may be another one in each step.
        if is_at_minimum or name in record.ledger.inputs:
            return entry.best
    has_learnt = name in record.motions and record.motions[name].has_learnt
    if entry.state is State.WAITING and judgement.status == "zero" and has_learnt:
        return judgement._replace(fault=None)  # A rare batch has trained it between two samples.
    if entry.state is State.WAITING and judgement.fault and judgement.status not in ("frozen", "error"):
        if name in record.updates.supplied:  # From a copy of the model, as master weights are.
            return judgement._replace(fault=None)
        if judgement.fault.kind == "never_read" and record.updates.is_named_by("spared", name):
            return judgement._replace(fault=judgement.fault._replace(benign=True, hint=_SPARED))
    return judgement


def _conclude(
    record: Record, result: Assessment, step: int, unheld: list[str], ended: bool, is_complete: bool
) -> None:
    """Add what is known of NaN, magnitudes and updates to the verdicts on arrival."""
    ledger, updates, episode = record.ledger, record.updates, record.episodes.current
    result.losses, result.fixed = record.losses, {*ledger.fixed, *updates.named_by("masked")}
    record.episodes.blame_update(
        updates.update_of(episode.spread_to or episode.names if episode else ())[0], ended
    )
    add_nan_verdict(record.episodes, result, ended, record.hint_for)
    is_spoiled = any(judgement.status == "nonfinite" for judgement in result.judgements.values())
    is_spoiled |= result.loss_fault is not None and not result.loss_fault.benign
    if explosion := record.trends.explosion(is_spoiled):
        # A line search tries points far out, and comes back from them.
        if is_spoiled or ended or step >= explosion.step + PATIENCE:
            _explode(record, result, explosion, is_spoiled)
        return
    _explain_unheld(record, result, unheld)
    if is_spoiled:
        return
    healthy = (
        j for name, j in result.judgements.items() if not j.fault and not ledger.entries[name].best.fault
    )
    norms = {j.parameter.name: j.gradient.norm if j.gradient else 0.0 for j in healthy}
    standing = Standing(
        step,
        record.motions,
        norms,
        ledger.entries if step else (),  # Before any step, only a symbolic gradient has been seen.
        ledger.held,
        ledger.inputs,
        record.sparse,
        record.gradient_calls,
        is_complete,
        record.trends.is_loss_constant,
    )
    # A dropped result may be that of a dry run, so the first steps get to show otherwise.
    if not ended and not record.schedule.is_tracing_over(step) and step:
        return
    rules = UpdateRules(updates)
    lost = rules.lost(standing) if episode is None else []
    explained = {
        name for conclusion in lost if conclusion.severity != "note" for name in conclusion.parameters
    }
    idle = {name for conclusion in lost for name in conclusion.parameters}
    idle |= updates.awaiting_a_turn(ledger.held or ())
    weak = list(
        record.trends.conclusions(record.motions, norms, {*idle, *unheld, *result.fixed, *ledger.inputs})
    )
    explained |= {name for conclusion in weak for name in conclusion.parameters}
    result.conclusions += [*lost, *weak, *rules.wrong(standing, record.forms.lookups)]
    if episode is None:
        result.conclusions += rules.lost_somehow(standing, explained)
    if episode is None and not lost and (ended or step >= LONG_RUN):
        result.conclusions += rules.wasted(standing)
    result.caveats = [*result.caveats, *standing.unchecked]


def _explain_unheld(record: Record, result: Assessment, unheld: list[str]) -> None:
    """Parameters that no optimizer holds, and the old ones that it holds in their place, are one fault."""
    ledger, updates = record.ledger, record.updates
    held_in_vain = ledger.waiting & (ledger.held or set())
    # A layer that replaces another takes over its name, which the optimizer seems to hold.
    heirs = (name for name in updates.named_by("made_after_optimizer") if name in (ledger.held or ()))
    heirs = (name for name in heirs if record.motions.have_moved([name]) and updates.named_by("replaced"))
    learning = [name for name in (*unheld, *heirs) if name not in result.fixed]

    def shapes(names: Iterable[str]) -> Counter[object]:
        return Counter(ledger.entries[name].best.parameter.shape for name in names)

    unread = {name for name in held_in_vain if ledger.entries[name].best.status == "unused"}
    twins = unread if unread and shapes(unread) == shapes(learning) else set()
    stories, result.unheld = UpdateRules(updates).unheld(learning, record.motions, holds_twins=bool(twins))
    result.unheld += [
        name for name in unheld if name in ledger.fixed and not record.motions.have_moved([name])
    ]
    result.conclusions += stories
    result.optimizer_place = updates.optimizer_of(result.unheld)
    replaced = ledger.waiting & updates.named_by("replaced").keys()
    result.unlisted = {*result.unlisted, *replaced, *(twins if stories else ())}


def _explode(record: Record, result: Assessment, explosion: Explosion, ended_in_nan: bool) -> None:
    """An explosion, the activations that it saturates and the NaN that ends it are one fault."""

    def is_part(name: str, status: str) -> bool:
        lapse = record.ledger.entries[name].lapse
        saturated = status == "zero" and lapse is not None and lapse.first >= explosion.step
        return status in ("ok", "nonfinite") or saturated

    names = [name for name, j in result.judgements.items() if is_part(name, j.status)]
    end = record.episodes.current
    story = explosion.story + (f" It reached NaN or Inf in step {end.first}." if end and ended_in_nan else "")
    if explosion.slope:
        fault = explosion.slope.fault._replace(aside=story)
    else:
        location, rate = record.updates.update_of(names)
        story += "" if rate is None else f" The learning rate of this update is {rate:.3g}."
        fault = Fault(
            "exploding", location=sourced(location or first_place(names, record.gradient_calls)), detail=story
        )
    for name in names:
        if symptom := result.judgements[name].fault:
            placed = symptom._replace(location=fault.location, op=fault.op)
            result.judgements[name] = result.judgements[name]._replace(fault=placed)
    result.unlisted, result.loss_fault = {*result.unlisted, *names}, None
    result.conclusions = [Conclusion(fault._replace(step=explosion.step), names)]
