"""Recognising an exception that a sparse array causes."""

from __future__ import annotations

import re

from gradbridge.plugin import Refusal, is_from_numpy, values_at
from gradbridge_jax import recognition
from gradbridge_jax.tracing.places import Places

_WORDS = re.compile(r"BCOO|BCSR|[Ss]parse (and dense|array|matri)")


def refusal_in(error: Exception) -> Refusal | None:
    locator = Places().locator
    held = [value for value in values_at(error, locator) if recognition.is_sparse(value)]
    if _WORDS.search(str(error)) or (held and is_from_numpy(error)):
        return Refusal("sparse", locator.of_error(error), [value.data.shape for value in held])
    return None
