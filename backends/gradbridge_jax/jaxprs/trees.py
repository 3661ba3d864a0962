"""The names of a pytree's leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey

from gradbridge import UsageError
from gradbridge.plugin import describe_error, describe_type
from gradbridge_jax import recognition

Path = tuple[Any, ...]
_MAX_DEPTH = 200
_LINEN_STATE = (DictKey("batch_stats"), DictKey("cache"), DictKey("intermediates"))


class Flat(NamedTuple):
    paths: list[Path]
    leaves: list[Any]
    structure: Any


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Flat:
    """The paths leave out the `.value` of the boxes in which Flax keeps its arrays.

    `is_leaf` is not asked about built-in containers.
    """
    too_deep = False
    boxes: set[Path] = set()

    # Left to itself, JAX would follow a cycle to a RecursionError, after which the stack stays shortened.
    def stops_at(path: Path, node: Any) -> bool:
        nonlocal too_deep
        too_deep |= len(path) > _MAX_DEPTH
        if recognition.is_ordinary(node):
            return too_deep
        if recognition.is_flax_box(node):
            boxes.add(path)
        return too_deep or (is_leaf is not None and is_leaf(node))

    try:
        pairs, structure = jax.tree_util.tree_flatten_with_path(tree, stops_at, is_leaf_takes_path=True)
    except ValueError as error:
        raise UsageError(
            f"JAX cannot flatten the {describe_type(tree)} ({describe_error(error)}). "
            "Give each dict keys of one type."
        ) from error
    if too_deep:
        raise UsageError(f"The {describe_type(tree)} holds itself. Pass a pytree without cycles.")
    paths = [path[:-1] if boxes and path[:-1] in boxes else path for path, _ in pairs]
    return Flat(paths, [leaf for _, leaf in pairs], structure)


def name_of(path: Sequence[Any]) -> str:
    return str(jax.tree_util.keystr(tuple(path), simple=True, separator="."))


def is_linen_state(path: Path) -> bool:
    """Whether a leaf is in one of the collections that linen keeps beside "params"."""
    return bool(path) and path[0] in _LINEN_STATE


def is_inexact(value: Any) -> bool:
    """Whether an array or an abstract value holds floats or complex numbers."""
    dtype = getattr(value, "dtype", None)
    return dtype is not None and _is_inexact(dtype)


@cache
def _is_inexact(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.numpy.inexact))
