"""Checking that a parameter which the trace calls unused really is.

A TorchScript function, a C++ extension or another thread can use a value without the trace seeing it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from gradbridge.plugin import Graph, ancestors

HIDDEN_USE = (
    "The loss changes with a parameter that no recorded operation connects to it. Something out of sight "
    "uses it without recording a gradient, such as TorchScript, a C++ extension, pickling or another thread."
)


def without_path(graph: Graph, names: Iterable[str]) -> list[str]:
    names = list(names)
    read = ancestors([*graph.terms.values(), *graph.escapes], graph.sources) if names else set()
    return [name for name in names if graph.parameters[name] not in read]


def shift(tensor: Any) -> None:
    """Unevenly, so that a normalisation does not undo it."""
    if tensor.layout == torch.strided and not tensor.is_nested:
        offsets = torch.arange(tensor.numel(), device=tensor.device).cos().reshape(tensor.shape)
        tensor.data.add_(offsets.to(tensor.dtype), alpha=0.1)


def changes_with_shift(losses: Mapping[str, float], rerun: Callable[[bool], Mapping[str, float]]) -> bool:
    """`rerun` gives the losses with or without the shift. A loss that changes by itself proves nothing."""
    try:
        return rerun(True) != losses and rerun(False) == losses
    except Exception:  # The user's code met values that we made up.
        return False
