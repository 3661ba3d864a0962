"""Updates use gradient that the update before has used.

It takes {AGREEING_UPDATES} such updates, and {REUSED_SHARE:.0%} of those inspected since the first. The line
is the update.
"""

from __future__ import annotations

from gradbridge.analysis.fault import Conclusion, Fault, sourced
from gradbridge.watching.history import History
from gradbridge.watching.rules.common import AGREEING_UPDATES, Results, by_update


def check(history: History) -> Results:
    updates, arriving = history.updates, history.arriving()
    stale = [
        name for name, totals in updates.items() if totals.reused >= AGREEING_UPDATES and name in arriving
    ]
    for line, names in by_update(history, stale):
        fault = Fault("stale_gradient", location=sourced(line), step=updates[names[0]].first_reused)
        yield Conclusion(fault, names, explains=())
