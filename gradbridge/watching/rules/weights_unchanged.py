"""After {STILL_UPDATES} or more updates no weight has changed, for no reason that was seen.

The line is the update.
"""

from __future__ import annotations

from gradbridge.watching.history import History
from gradbridge.watching.rules.common import (
    STILL_UPDATES,
    Results,
    Wording,
    gradient_call_of,
    once_it_lasts,
    standing_still,
    updates_since_first_sample,
)

_WORDING = Wording(
    "not_updated",
    "After {count:,} updates every weight is what it was, so their result is dropped or is zero.",
    "pass the updated weights on to the next step, and check that the learning rate is not 0.",
)


def check(history: History) -> Results:
    if history.nans.current or history.have_moved():
        return
    loaded = history.script.handlings.lines("overwritten")
    still = (name for name in standing_still(history) if name not in loaded)
    if names := [name for name in still if updates_since_first_sample(history, name) >= STILL_UPDATES]:
        line = history.updates.line_and_rate(names)[0] or gradient_call_of(history, names)
        finding = _WORDING.at(line, names, count=history.updates.count)
        yield once_it_lasts(history, finding, "No weight has changed")
