"""The names of a pytree's leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import GetAttrKey

from gradbridge import UsageError
from gradbridge.plugin import describe_error, describe_type

Path = tuple[Any, ...]
_BOXED_VALUE = GetAttrKey("value")


class Flat(NamedTuple):
    paths: list[Path]
    leaves: list[Any]
    structure: Any


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Flat:
    try:
        pairs, structure = jax.tree_util.tree_flatten_with_path(tree, is_leaf)
    except RecursionError:
        raise UsageError(f"The {describe_type(tree)} holds itself. Pass a pytree without cycles.") from None
    except ValueError as error:
        raise UsageError(
            f"JAX cannot flatten the {describe_type(tree)} ({describe_error(error)}). "
            "Give each dict keys of one type."
        ) from error
    return Flat([path for path, _ in pairs], [leaf for _, leaf in pairs], structure)


def name_of(path: Sequence[Any]) -> str:
    """The dotted key path, less the `.value` of the box in which Flax keeps an array."""
    if len(path) > 1 and path[-1] == _BOXED_VALUE:
        path = path[:-1]
    return str(jax.tree_util.keystr(tuple(path), simple=True, separator="."))


def is_inexact(value: Any) -> bool:
    """Whether an array or an abstract value holds floats or complex numbers."""
    dtype = getattr(value, "dtype", None)
    return dtype is not None and bool(jax.dtypes.issubdtype(dtype, jax.numpy.inexact))
