"""The exceptions and the warning that gradbridge raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradbridge.report import Report


class GradbridgeError(Exception):
    """Base of every exception that gradbridge raises itself."""


class UsageError(GradbridgeError, TypeError, ValueError):
    """The arguments cannot be used. The message says what was passed and what to do."""


class BackendUnavailableError(UsageError, ImportError):
    """The backend, or the framework that it needs, cannot be loaded."""


class GradientError(GradbridgeError, RuntimeError):
    """Gradients are missing or broken. The message is the report, which `report` also holds."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class DensifyError(GradbridgeError, ValueError):
    """A gradient cannot be made dense, or would be too large."""


class GraphTooLargeError(GradbridgeError):
    """The forward pass has more operations than the configured limit."""


class RankTimeoutError(GradbridgeError, TimeoutError):
    """A process of a distributed job did not arrive in time."""


class ReportFormatError(GradbridgeError, ValueError):
    """A saved report cannot be read."""


class GradbridgeWarning(UserWarning):
    """A plugin, or gradbridge itself, failed in a way that need not stop the caller."""


def describe_type(value: object) -> str:
    """The qualified name of a value's type, for error messages."""
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def describe_error(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def may_reject_values(error: BaseException | None) -> bool:
    """Whether a NaN can be the reason for it."""
    others = (OSError, LookupError, TypeError, AttributeError, NameError, ImportError, MemoryError)
    return isinstance(error, Exception) and not isinstance(error, others)
