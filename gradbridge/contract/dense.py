"""What the hook `gradbridge_densify` is handed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradbridge.errors import DensifyError
from gradbridge.toolkit.nesting import join_name


@dataclass(frozen=True)
class DenseRequest:
    """What a densifier needs to know about the gradient in hand.

    name: the parameter's name, or the gradient's path in the nesting. Empty if it has neither.
    like: the parameter, or None if it was not given.
    """

    name: str
    like: Any
    max_bytes: float | None
    _to_numpy: bool
    _fill: bool
    _enclosing: tuple[int, ...]
    _recurse: Callable[[Any, DenseRequest], Any]

    def reserve(self, shape: Sequence[int | None], itemsize: int) -> None:
        """Refuse a result above the limit. A size that is not known yet counts as 1."""
        size = math.prod(1 if length is None else int(length) for length in shape) * itemsize
        if self.max_bytes is not None and size > self.max_bytes:
            raise self.error(
                f"dense, in shape {tuple(shape)}, it needs {size:,} bytes ({size / 2**30:,.1f} GiB), "
                f"more than max_bytes={self.max_bytes:,}. Keep it sparse, or raise max_bytes"
            )

    def error(self, reason: str) -> DensifyError:
        """An exception that names the parameter, to be raised by the densifier."""
        return DensifyError(
            f"Cannot densify the gradient{f' of {self.name!r}' if self.name else ''}: {reason}."
        )

    def densify(self, member: Any, key: object = "", like: Any = None) -> Any:
        """Densify a member of a container type of your own."""
        return self._recurse(member, replace(self, name=join_name(self.name, key).rstrip("."), like=like))
