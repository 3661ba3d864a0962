"""Recognising an exception that a sparse or nested tensor causes."""

from __future__ import annotations

import re
import traceback
from typing import Any

import torch

from gradbridge.plugin import Form, Refusal, values_at
from gradbridge_torch.tracing.places import LOCATOR

_WORDS: dict[Form, str] = {
    "ragged": r"(?i)nested ?tensor|jagged",
    "sparse": r"\b[Ss]parse(?!Adam)|uncoalesced|doesn't have storage",
}


def refusal_in(error: Exception) -> Refusal | None:
    """PyTorch's messages name the layout. Inside a model's forward pass they are about an input."""
    text = str(error).partition(". ")[0]  # Later sentences may list every layout.
    form = next((form for form, words in _WORDS.items() if re.search(words, text)), None)
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if form is None or "dense gradients" in text or any(f.f_code.co_name == "forward" for f in frames):
        return None
    tensors = [value for value in values_at(error, LOCATOR) if isinstance(value, torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    return Refusal(form, LOCATOR.of_error(error), [tuple(t.shape) for t in tensors if _is_sparse(t)])


def _is_sparse(tensor: Any) -> bool:
    return not tensor.is_nested and tensor.layout != torch.strided
