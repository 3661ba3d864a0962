"""What a recorder asks of the experiment or the watch that it works for."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Owner:
    is_paused = False
    """Whether nothing should be recorded for now."""

    def guard(self) -> AbstractContextManager[None]:
        """Surrounds the recorder's own work, and never TensorFlow's."""
        return nullcontext()

    def before_write(self, handle: Any) -> None:
        """A variable may be about to change."""

    def leaves_out(self, function: Any) -> bool:
        """Whether a call of a traced function is not worth following."""
        return False

    def call_failed(self, function: Any, error: Exception) -> None:
        """Building the backward pass of a function raised, and the error is on its way to the user."""
