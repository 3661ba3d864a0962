"""Recognising an exception that a sparse variable or a SciPy matrix causes."""

from __future__ import annotations

import re

from gradbridge.plugin import Refusal, is_from_numpy, values_at
from gradbridge_theano.internals import Library

_WORDS = re.compile(r"\bSparse[A-Z\[]|[Ss]parse (array|matri|variable|type)|\b(csr|csc|coo)_(matrix|array)\b")


def refusal_in(library: Library, error: Exception) -> Refusal | None:
    """The first line is the message. What the library adds below it describes every input of the node."""
    shapes = [value.shape for value in values_at(error, library.locator) if hasattr(type(value), "nnz")]
    if _WORDS.search(str(error).strip().partition("\n")[0]) or (shapes and is_from_numpy(error)):
        return Refusal("sparse", library.locator.of_error(error), shapes)
    return None
