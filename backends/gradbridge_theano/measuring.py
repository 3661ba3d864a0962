"""Norms and health of dense and sparse values."""

from __future__ import annotations

from typing import Any

from gradbridge.plugin import Gradient, host_norm


def summary(gradient: Any) -> Gradient:
    if not hasattr(gradient, "nnz"):
        return Gradient(host_norm(gradient))
    summed = gradient.tocsr(copy=True) if gradient.format != "csc" else gradient.copy()
    summed.sum_duplicates()
    return Gradient(host_norm(summed.data), "sparse", summed.nnz < gradient.nnz)
