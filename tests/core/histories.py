"""Reports with a made-up history, for the tests of tables and pictures."""

from dataclasses import replace

from gradbridge.report import Finding, Sample
from tests.core.sketches import healthy

STEPS = (1, 2, 3, 10, 17, 46, 75, 172)


def with_history(names, norm=lambda index, step: 1.0, *findings, steps=STEPS, loss=lambda step: 1 / step):
    """`norm` gives the gradient norm of each parameter. An update is a thousandth of it."""
    history = []
    for step in steps:
        norms = {name: norm(index, step) for index, name in enumerate(names)}
        norms = {name: value for name, value in norms.items() if value is not None}
        updates = {name: value / 1000 for name, value in norms.items()}
        history.append(Sample(step, loss(step), norms, dict.fromkeys(names, 1.0), updates))
    return replace(healthy(*names).report(), history=tuple(history), findings=findings)


def finding(kind, names, step=None, severity="warning"):
    return Finding(kind, severity, "it happens", parameters=tuple(names), step=step)
