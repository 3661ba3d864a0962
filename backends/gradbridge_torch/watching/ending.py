"""A forward pass that holds NaN or Inf, and that no gradient call follows since the script stops there."""

from __future__ import annotations

import math
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np
import torch

from gradbridge.plugin import (
    TOTAL,
    Flow,
    Health,
    Monitor,
    Observation,
    Pause,
    call_from,
    intercept,
    is_stand_in,
    may_reject_values,
)
from gradbridge_torch import internals
from gradbridge_torch.measuring import health_of
from gradbridge_torch.tracing.history import op_of
from gradbridge_torch.tracing.places import LOCATOR
from gradbridge_torch.tracing.rules import ROLES
from gradbridge_torch.watching.discovery import tensors_at_hand

_MAX_FRUITLESS_LOOKS = 20
_MAX_TESTS = 10_000
_MAX_SUMMANDS = 64


class Ending:
    """One thread's. `explain` traces a tensor's NaN, and `look` runs a function as gradbridge's own work."""

    def __init__(
        self,
        monitor: Monitor,
        explain: Callable[[Any], Flow | None],
        look: Callable[[Callable[[], None]], None],
    ) -> None:
        self._monitor, self._explain, self._guarded = monitor, explain, look
        self.fresh_from = internals.sequence_number()
        """Autograd nodes from this number on were made after the last gradient call."""
        self.found: tuple[float, Flow | None] | None = None
        self._globals: list[dict[str, Any]] = []
        self._found_at: object = None
        self._known_terms: set[object] = set()
        self._outcomes: dict[object, object] = {}
        self._fruitless_looks: Counter[object] = Counter()
        self._patches: ExitStack | None = None
        self.pause = Pause()

    def pass_by(self) -> None:
        """The script goes on, to another forward pass or to a gradient call."""
        if self.found and self._known_terms:
            loss, flow = self.found
            self._monitor.observe(Observation([], losses={TOTAL: loss}, flow=lambda: flow))

    def after_call(self, roots: Sequence[Any], is_checked: bool) -> None:
        self.fresh_from, self.found = internals.sequence_number(), None
        if is_checked:
            frames = [frame for frame, _ in LOCATOR.user_scopes(sys._getframe())]
            self._globals = [frame.f_globals for frame in frames]
            self._known_terms.update(*map(_terms_of, roots))

    def attach(self) -> None:
        """The loss may be gone when the script ends, so the script's own test for NaN has to be noticed."""
        if self._patches is None:
            stack = self._patches = ExitStack()
            for name in ("item", "__float__", "__bool__", "numpy", "tolist"):
                stack.enter_context(intercept(torch.Tensor, name, self._read))

    def detach(self) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            patches.close()

    def was_read(self, tensor: Any, value: object, frame: FrameType | None) -> None:
        """The script has got a number that is not finite, or a test has come out otherwise than last time."""
        if type(value) is np.ndarray and value.size == 1:
            value = value.item()
        is_test = type(value) is bool
        if not (is_test or (type(value) is float and not math.isfinite(value))):
            return
        while frame and (is_stand_in(frame) or frame.f_globals.get("__name__", "").startswith("gradbridge")):
            frame = frame.f_back
        site = frame and (id(frame.f_code), frame.f_lasti)
        if self.found and self._found_at == (site, is_test and value):
            self._guarded(self.pass_by)
        if self.found or (is_test and self._outcomes.get(site) is value) or len(self._outcomes) > _MAX_TESTS:
            return
        self._outcomes[site] = value
        if self._fruitless_looks[site] < _MAX_FRUITLESS_LOOKS:
            self._guarded(lambda: self._look([tensor, *tensors_at_hand()], any_shape=False))
            self._fruitless_looks[site] += self.found is None
            self._found_at = site, is_test and value

    def last_look(self, error: BaseException | None) -> tuple[float, Flow | None] | None:
        if self.found is None:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
            spaces = [*self._globals, *(dict(frame.f_locals) for frame in frames)]
            self._look(tensors_at_hand(spaces), any_shape=may_reject_values(error))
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
            is_scalar = tensor.numel() == 1
            if any_shape or (is_scalar and self._is_like_a_loss(tensor)):
                health = health_of(tensor)
                if health & (Health.NONFINITE if is_scalar else Health.NAN):
                    value = math.nan if health & Health.NAN else float(tensor.detach().real)
                    self.found = value, self._explain(tensor)
                    return

    def _is_like_a_loss(self, tensor: Any) -> bool:
        """A metric may be NaN in a healthy run."""
        return not self._known_terms or not self._known_terms.isdisjoint(_terms_of(tensor))

    @staticmethod
    def _number(tensor: Any) -> int:
        function = internals.grad_fn_of(tensor)
        return -1 if function is None else internals.sequence_number(function)


def _terms_of(loss: Any) -> set[object]:
    """The last two operations of each summand."""
    terms: set[object] = set()
    functions = [internals.grad_fn_of(loss)]
    for function in filter(None, islice(functions, _MAX_SUMMANDS)):
        inputs = [earlier for earlier, _ in function.next_functions if earlier is not None]
        if ROLES.get(op_of(function)) in ("sum", "scale", "quotient"):
            functions += inputs
        else:
            terms.add((op_of(function), *map(op_of, inputs[:1])))
    return terms
