"""Checking that a parameter which the trace calls unused really is.

Compiled code or another thread can use a value without the trace seeing it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from gradbridge.contract.backend import Run
from gradbridge.debug import log_answer
from gradbridge.diagnosis.baseline import Baseline
from gradbridge.evidence.graph import Graph, ancestors

HIDDEN_USE = (
    "The loss changes with a parameter that no recorded operation connects to it. Something out of sight "
    "uses it without recording a gradient, such as compiled code, an extension, pickling or another thread."
)


def has_hidden_use(
    run_shifted: Callable[[Sequence[str]], Run | None],
    graph: Graph,
    losses: Mapping[str, float],
    without_gradient: Iterable[str],
) -> bool:
    """Whether the loss changes with the parameters that have no path. One that changes by itself does not."""

    def losses_with(shifted: Sequence[str]) -> Mapping[str, float] | None:
        run = run_shifted(shifted)
        return run.losses() if run else None

    unused = _without_path(graph, list(without_gradient))
    baseline = Baseline(losses, lambda: losses_with(()))
    try:
        shifted = losses_with(unused) if unused else None
        return bool(shifted and baseline.changed(shifted, lambda: losses_with(unused)) and baseline.is_steady)
    except (Exception, SystemExit):
        log_answer("the loss raised on made-up parameters")
        return False


def _without_path(graph: Graph, names: Sequence[str]) -> list[str]:
    read = ancestors([*graph.terms.values(), *graph.escapes], graph.sources) if names else set()
    return [name for name in names if graph.parameters.get(name) not in read]
