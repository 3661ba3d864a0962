"""Where the running operation is: the user's line, and the path of the module around it."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from gradbridge.plugin import Location, Locator

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_DISTRIBUTIONS = os.path.join(_TORCH, "distributions", "")
# These only hand the caller's own request on.
_RELAYS = tuple(
    _TORCH + name
    for name in (
        "overrides.py",
        "_tensor.py",
        "_ops.py",
        "_jit_internal.py",
        "functional.py",
        os.path.join("nn", "modules", "module.py"),
        os.path.join("nn", "parameter.py"),
        "autograd",
        "utils",
    )
)
_FUNCTIONAL = os.path.join(_TORCH, "nn", "functional.py")
# Keras counts as part of the framework, as it does on its other backends.
LOCATOR = Locator("torch", "gradbridge_torch", "gradbridge_keras", "keras")


def _caller(frame: FrameType | None, relays: tuple[str, ...]) -> FrameType | None:
    """The nearest frame that is neither gradbridge's nor in one of `relays`."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("gradbridge", "gradbridge_torch") and not frame.f_code.co_filename.startswith(
            relays
        ):
            break
        frame = frame.f_back
    return frame


def called_by_torch(frame: FrameType) -> bool:
    """Whether the running operation is a detail of one of PyTorch's own layers or distributions."""
    caller = _caller(frame, (*_RELAYS, _FUNCTIONAL))
    return caller is not None and caller.f_code.co_filename.startswith(_TORCH)


def called_by_keras(frame: FrameType) -> bool:
    caller = _caller(frame, _RELAYS)
    return caller is not None and caller.f_globals.get("__name__", "").startswith("keras.")


def called_by_sample(frame: FrameType) -> bool:
    caller = _caller(frame, _RELAYS)
    while caller is not None and caller.f_code.co_filename.startswith(_DISTRIBUTIONS):
        if caller.f_code.co_name == "sample":
            return True
        caller = caller.f_back
    return False


class Places:
    def __init__(self, path_of: Callable[[Any], str | None]) -> None:
        self.path_of = path_of
        self.inside: Any = None
        """The innermost module that is being called, from `Locator.entering`."""
        self.originals: dict[int, Any] = {}
        """The module behind each part of the DataParallel replica that is running."""

    def here(self) -> Location | None:
        return LOCATOR.here(self.inside)
