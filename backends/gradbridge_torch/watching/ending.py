"""A forward pass that holds NaN or Inf, and that no gradient call follows since the script stops there."""

from __future__ import annotations

import math
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from gradbridge.plugin import Flow, Health, Pause, call_from, intercept, is_stand_in
from gradbridge_torch import internals
from gradbridge_torch.measuring import health_of
from gradbridge_torch.tracing.places import LOCATOR
from gradbridge_torch.watching.census import tensors_at_hand

_MAX_VAIN_LOOKS = 20
_MAX_TESTS = 10_000


class Ending:
    """One thread's. `explain` traces a tensor's NaN, and `look` runs a function as gradbridge's own work."""

    def __init__(
        self, explain: Callable[[Any], Flow | None], look: Callable[[Callable[[], None]], None]
    ) -> None:
        self._explain, self._guarded = explain, look
        self.fresh_from = internals.sequence_number()
        """Autograd nodes from this number on were made after the last gradient call."""
        self.found: tuple[float, Flow | None] | None = None
        self._globals: list[dict[str, Any]] = []
        self._is_in_function = False
        self._outcomes: dict[object, object] = {}
        self._vain_looks: Counter[object] = Counter()
        self._patches: ExitStack | None = None
        self.pause = Pause()

    def after_call(self, is_checked: bool) -> None:
        self.fresh_from, self.found = internals.sequence_number(), None
        if is_checked:
            frames = [frame for frame, _ in LOCATOR.user_scopes(sys._getframe())]
            self._globals = [frame.f_globals for frame in frames]
            self._is_in_function = any(frame.f_code.co_name != "<module>" for frame in frames)

    def attach(self) -> None:
        """A function's variables are gone when the script ends, so its own test for NaN has to be noticed."""
        if self._patches is None and self._is_in_function:
            stack = self._patches = ExitStack()
            for name in ("item", "__float__", "__bool__"):
                stack.enter_context(intercept(torch.Tensor, name, self._read))

    def detach(self) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            patches.close()

    def was_read(self, tensor: Any, value: object, frame: FrameType | None) -> None:
        """The script has got a number that is not finite, or a test has come out otherwise than last time."""
        is_test = type(value) is bool
        if not (is_test or (type(value) is float and not math.isfinite(value))) or self.found:
            return
        while frame and (is_stand_in(frame) or frame.f_globals.get("__name__", "").startswith("gradbridge")):
            frame = frame.f_back
        site = frame and (id(frame.f_code), frame.f_lasti)
        if (is_test and self._outcomes.get(site) is value) or len(self._outcomes) > _MAX_TESTS:
            return
        self._outcomes[site] = value
        if self._vain_looks[site] < _MAX_VAIN_LOOKS:
            self._guarded(lambda: self._look([tensor, *tensors_at_hand()], any_shape=False))
            self._vain_looks[site] += self.found is None

    def last_look(self, error: BaseException | None) -> tuple[float, Flow | None] | None:
        if self.found is None:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
            spaces = [*self._globals, *(dict(frame.f_locals) for frame in frames)]
            self._look(tensors_at_hand(spaces), any_shape=isinstance(error, Exception))
        return self.found

    def _read(self, original: Callable[..., Any], tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Only a tensor with history can make these warn, and an optimizer reads one without for each weight.
        depth = int(tensor.requires_grad)
        value = call_from(sys._getframe(), original, (tensor, *args), kwargs, depth)
        if not self.pause:
            self.was_read(tensor, value, sys._getframe())
        return value

    def _look(self, tensors: Iterable[Any], any_shape: bool) -> None:
        """An Inf among many values may be a mask. So may a NaN, unless something has raised."""
        fresh = [tensor for tensor in tensors if self._number(tensor) >= self.fresh_from]
        for tensor in sorted(fresh, key=self._number, reverse=True):
            if (is_scalar := tensor.numel() == 1) or any_shape:
                health = health_of(tensor)
                if health & (Health.NONFINITE if is_scalar else Health.NAN):
                    value = math.nan if health & Health.NAN else float(tensor.detach().real)
                    self.found = value, self._explain(tensor)
                    return

    @staticmethod
    def _number(tensor: Any) -> int:
        function = internals.grad_fn_of(tensor)
        return -1 if function is None else internals.sequence_number(function)
