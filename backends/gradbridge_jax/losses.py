"""Checking and summing what a loss returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradbridge import UsageError
from gradbridge.plugin import Problem
from gradbridge_jax import recognition


def split(problem: Problem, result: Any, numbers: bool = False) -> tuple[dict[str, Any], Any]:
    """The checked terms and the auxiliary value. `numbers` admits Python's and NumPy's as terms."""

    def shape_of(value: Any) -> Any:
        if not recognition.is_array(value) and not (numbers and recognition.is_host_number(value)):
            return None
        if jnp.iscomplexobj(value):
            raise UsageError("The loss is complex, but must be real. Return its real part or its magnitude.")
        return jnp.shape(value)

    return problem.split(result, shape_of)


def sum_of(terms: Sequence[Any]) -> Any:
    """A float scalar, though a term may be a count or have the shape (1,)."""
    first, *others = (jnp.reshape(term, ()) if jnp.ndim(term) else term for term in terms)
    with jax.numpy_dtype_promotion("standard"):
        total = sum(others, first)
    return total if jnp.issubdtype(jnp.result_type(total), jnp.floating) else jnp.asarray(total, float)
