"""Saying what a watch looked at, and what it did not."""

from __future__ import annotations

from collections.abc import Iterator

from gradbridge.report import Finding
from gradbridge.watching.record import Record
from gradbridge.wording.catalogue import KINDS
from gradbridge.wording.names import abridged, counted, in_natural_order


def not_observed(breakdown: str | None, steps: int, has_verdicts: bool) -> list[Finding]:
    why = breakdown
    if why is None and steps and not has_verdicts:
        why = f"It saw {counted(steps, 'gradient call')}, and could examine none."
    kind = KINDS["not_observed"]
    return [Finding("not_observed", kind.severity, kind.headline, kind.hint, detail=why)] if why else []


def coverage(record: Record, steps: int) -> Iterator[str]:
    """Which questions were answered, and for which steps."""
    if not steps:
        return
    updates = record.updates.count
    yield f"Judged over {counted(steps, 'step')}" + (
        f" and {counted(updates, 'update')}." if updates else "."
    )
    if not record.samples:
        return
    saw_weights = any(motion.looks > 1 for motion in record.motions.values())
    is_applied = updates or record.motions.have_moved()
    questions = (
        "arrives"
        if not saw_weights
        else "arrives, is usable and is applied"
        if is_applied
        else "arrives and is usable"
    )
    sampled = (
        "every step"
        if record.samples >= steps
        else f"{counted(record.samples, 'step')}, up to step {record.last_sample:,}"
    )
    has_pulses = record.pulses >= steps > record.samples and record.episodes.trusts_pulses
    yield f"Whether the gradient {questions} was checked in {sampled}."
    if has_pulses:
        limit = " that get past the script's own test for them" if record.has_guard else ""
        unfelt = in_natural_order(record.episodes.unfelt)
        limit += f", except in {abridged(unfelt)}" if unfelt else ""
        yield f"Every step was checked for NaN and Inf{limit}."
    if record.swaps > 1:
        yield "Several models seem to share these names. A fault in only one of them may have gone unseen."
    if not saw_weights:
        yield "The weights were not compared, so whether it is usable and applied was not checked."
    elif not is_applied:
        yield "No update was seen, and the weights did not change."
    elif record.episodes.is_beyond_repair:
        return
    # No fault in itself: the rate may have decayed to 0, or the later gradients are only measured.
    elif 0 < (last := max(m.moved_by for m in record.motions.values())) <= record.last_sample // 2:
        yield f"No weight has changed since step {last:,}."
