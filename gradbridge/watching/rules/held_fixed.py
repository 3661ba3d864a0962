"""A network that gets no gradient and is in no optimizer, such as a target network, is meant to stay fixed.

Its cut is only a note.
"""

from __future__ import annotations

from gradbridge.analysis.assessment import Judgement
from gradbridge.watching.history import History
from gradbridge.watching.rules import no_gradient, zeroed
from gradbridge.watching.rules.common import Results

_HELD_CONSTANT = ("stop_gradient", "not_recorded", "never_read", "discarded")
_HINT = "no optimizer holds them either, so this is taken as intended."


def check(history: History) -> Results:
    for result in (*no_gradient.check(history), *zeroed.check(history)):
        if isinstance(result, Judgement) and result.fault and _is_meant(history, result, result.fault.kind):
            yield result._replace(fault=result.fault._replace(benign=True, hint=_HINT))


def _is_meant(history: History, judgement: Judgement, cause: str) -> bool:
    script, parameter = history.script, judgement.parameter
    if parameter.nature or parameter.name in (script.held or ()) or judgement.status in ("frozen", "error"):
        return False
    # If every parameter is in evaluation mode, that mode says nothing about which should learn.
    is_fixed = parameter.name in script.fixed and not script.fixed >= history.gradients.keys()
    return is_fixed or (cause in _HELD_CONSTANT and script.held is not None)
