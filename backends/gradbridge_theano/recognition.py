"""Recognising the classes of either library by name, with neither imported.

Most have kept their names since Theano and have moved between modules, some of them several times.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

LIBRARIES = ("theano", "pytensor")


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _bases(kind: type) -> dict[str, str]:
    """The library of each base class that belongs to one, by the name of the class."""
    return {base.__name__: package_of(base) for base in kind.__mro__ if package_of(base) in LIBRARIES}


_ancestry: Callable[[type], dict[str, str]] = lru_cache(maxsize=4096)(_bases)


def is_a(value: Any, *names: str) -> bool:
    return not _ancestry(type(value)).keys().isdisjoint(names)


def library_of(value: Any) -> str | None:
    """The library to which a symbolic variable belongs. None for anything else."""
    return _ancestry(type(value)).get("Variable")


def is_shared(variable: Any) -> bool:
    return is_a(variable, "SharedVariable")


def is_constant(variable: Any) -> bool:
    return is_a(variable, "Constant")


def is_free(variable: Any) -> bool:
    """Whether a variable has no value until one is fed."""
    return variable.owner is None and not is_a(variable, "SharedVariable", "Constant")


def is_sparse(variable: Any) -> bool:
    return is_a(variable.type, "SparseType", "SparseTensorType")


def is_generator(variable: Any) -> bool:
    return is_a(variable.type, "RandomType", "RandomStateType")


def is_numeric(variable: Any) -> bool:
    return hasattr(variable.type, "dtype") and not is_a(variable.type, "TypedListType")


def is_continuous(variable: Any) -> bool:
    return is_numeric(variable) and str(variable.type.dtype).startswith(("float", "complex"))


def is_null(gradient: Any) -> bool:
    return is_a(gradient.type, "NullType")


def is_disconnected(gradient: Any) -> bool:
    return is_a(gradient.type, "DisconnectedType")
