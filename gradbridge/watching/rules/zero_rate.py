"""The learning rate is 0 throughout, in {AGREEING_UPDATES} or more updates.

The line is the update. For one group beside others that learn, this is a note.
"""

from __future__ import annotations

from gradbridge.watching.history import History
from gradbridge.watching.rules.common import (
    AGREEING_UPDATES,
    Results,
    Wording,
    by_update,
    once_it_lasts,
    standing_still,
)

_WORDING = Wording(
    "not_updated",
    "The learning rate is 0 in every update that was inspected.",
    "check the learning rate and its schedule, for an integer division for example.",
)


def check(history: History) -> Results:
    updates = history.updates
    idle = {name for name, totals in updates.items() if totals.rate == totals.largest_rate == 0}
    if history.nans.current or not idle:
        return
    for line, names in by_update(history, filter(idle.__contains__, standing_still(history))):
        if history.have_moved():
            yield _WORDING.at(line, names, "note")
        else:
            has_lasted = updates[names[0]].count >= AGREEING_UPDATES
            yield once_it_lasts(history, _WORDING.at(line, names), "The learning rate has been 0", has_lasted)
