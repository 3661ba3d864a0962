"""The framework raises at a gradient call.

The verdicts of that call stand, whatever earlier steps showed, until a step gives the gradient. They are told
at once, before the traceback.
"""

from __future__ import annotations

from gradbridge.watching.history import History
from gradbridge.watching.rules.common import Results


def check(history: History) -> Results:
    yield from (totals.failure for totals in history.gradients.values() if totals.failure)
