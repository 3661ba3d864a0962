"""Checking and summing what a loss returns."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from gradbridge_tensorflow.parameters import is_variable


def shape_of(value: Any) -> Sequence[int | None] | None:
    """The shape of what may be a loss, and None for anything else. An unknown rank passes as a scalar."""
    if not isinstance(value, tf.Tensor) and not is_variable(value):
        return None
    shape = tf.TensorShape(value.shape)
    return () if shape.rank is None else tuple(shape.as_list())


def total_of(terms: Mapping[str, Any]) -> Any:
    first, *rest = map(tf.convert_to_tensor, terms.values())
    return functools.reduce(operator.add, (tf.cast(term, first.dtype) for term in rest), first)
