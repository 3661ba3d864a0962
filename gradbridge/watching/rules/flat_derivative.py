"""A summand of the loss depends on the parameters only through a derivative that is zero.

This is so for the second derivative of a ReLU network. It must hold in each traced step that looks for it, up
to {TRACES}. After only one it is a note. The line is that derivative.
"""

from __future__ import annotations

from gradbridge.watching.history import History
from gradbridge.watching.rules.common import Results

TRACES = 5


def check(history: History) -> Results:
    if traces := history.sizes.flat_traces:
        for found in history.sizes.traced.flat_derivatives:
            yield found._replace(severity=found.severity if traces > 1 else "note", explains=())
