"""The optimizer is handed no gradient, in {AGREEING_UPDATES} or more updates and in all that were inspected.

The line is the one that clears the gradient, or else the update. Clearing chosen layers beside others that
keep theirs is a way to freeze them, and only a note.
"""

from __future__ import annotations

from gradbridge.watching.history import History
from gradbridge.watching.rules.common import (
    AGREEING_UPDATES,
    Results,
    Wording,
    by_line,
    by_update,
    once_it_lasts,
    standing_still,
)

_CLEARED = Wording(
    "not_updated",
    "This line clears the gradient after it is computed and before the optimizer uses it.",
    "clear the gradients before the gradient call, or after the update.",
)
_EMPTIED = Wording(
    "not_updated",
    "A gradient is computed, but none is left when the optimizer steps.",
    "compute the gradient just before this line, and clear it only afterwards.",
)
_NO_GRADIENT_CALL = Wording(
    "not_updated",
    "The optimizer steps, but no gradient call comes before it, so it has nothing to apply.",
    "compute the loss's gradient before this line. Check that the call has its parentheses.",
)


def check(history: History) -> Results:
    updates, clearings = history.updates, history.script.handlings.lines("cleared")
    empty = [name for name, u in updates.items() if u.count >= AGREEING_UPDATES and not u.had_gradient]
    if history.nans.current or not empty:
        return
    # These need not stand still: weight decay moves a weight whose gradient has been set to zero.
    cleared = clearings.keys() & history.arriving()
    for line, names in by_line(filter(cleared.__contains__, empty), clearings.get):
        yield _CLEARED.at(line, names, "note" if all(updates[name].is_left_out for name in names) else None)
    # Before any step, only a symbolic gradient has been seen.
    sampled = history.gradients.keys() if history.progress.steps else set[str]()
    unexplained = (set(empty) - sampled | set(empty).intersection(standing_still(history))) - cleared
    # One unused head among many parameters is a matter of its gradient, and not of the update.
    for line, names in by_update(history, (name for name in updates if not updates[name].parameter.frozen)):
        if unexplained.issuperset(names):
            finding = (_NO_GRADIENT_CALL if sampled.isdisjoint(names) else _EMPTIED).at(line, names)
            suspicion = "An optimizer has been handed no gradient"
            yield once_it_lasts(history, finding, suspicion) if history.progress.steps else finding
