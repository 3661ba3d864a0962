"""Checking what a loss function returned."""

from __future__ import annotations

from typing import Any

import torch

from gradbridge import UsageError
from gradbridge.plugin import Problem


def terms_of(problem: Problem, result: Any) -> tuple[dict[str, Any], Any]:
    """The real scalar terms by name, and the auxiliary value."""
    terms, aux = problem.split(result, _shape_of)
    for term in terms.values():
        if term.is_complex():
            raise UsageError(f"The loss is {term.dtype}, but must be real. Take its abs() or its real part.")
    return terms, aux


def _shape_of(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, torch.Tensor):
        return None
    return (value.numel(),) if value.is_nested else tuple(value.shape)
