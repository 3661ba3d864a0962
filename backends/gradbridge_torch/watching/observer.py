"""What happens around each gradient call and each optimizer step of a watched script."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch

from gradbridge.plugin import Monitor
from gradbridge_torch import internals
from gradbridge_torch.parameters import Inventory, tensors_held_by
from gradbridge_torch.tracing.history import leaves_behind
from gradbridge_torch.watching.calls import GradientCall
from gradbridge_torch.watching.eager import EagerStep
from gradbridge_torch.watching.names import Roster
from gradbridge_torch.watching.ranks import Ranks
from gradbridge_torch.watching.recorder import ScriptRecorder


class _Thread:
    """Each thread that makes gradient calls has a trace of its own."""

    def __init__(self) -> None:
        self.recorder: ScriptRecorder | None = None
        self.compiled_call: FrameType | None = None
        self.in_call = False
        self.observed = False
        self.unreached: list[Any] = []

    def __del__(self) -> None:
        # A function mode that outlived its thread would be freed while Python shuts down.
        if self.recorder is not None:
            self.recorder.detach()


class Observer:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self._threads = threading.local()
        self._recorders: WeakSet[ScriptRecorder] = WeakSet()
        self._lock = threading.RLock()
        self._roster = Roster()
        self._ranks: Ranks | None = None
        self._process = os.getpid()
        self._unheld: set[str] = set()

    @property
    def _thread(self) -> _Thread:
        if not hasattr(self._threads, "own"):
            self._threads.own = _Thread()
        own: _Thread = self._threads.own
        return own

    @property
    def recorder(self) -> ScriptRecorder | None:
        return self._thread.recorder

    @property
    def is_listening(self) -> bool:
        """A reentrant checkpoint makes gradient calls of its own, and a forked worker is not the script."""
        is_inner = self._thread.in_call or internals.in_backward_pass() or torch.compiler.is_compiling()
        return not (is_inner or self.monitor.paused) and os.getpid() == self._process

    def follow_schedule(self) -> None:
        """Start or end the trace, as the monitor wishes."""
        thread = self._thread
        if self.monitor.tracing:
            if thread.recorder is None:
                thread.recorder = ScriptRecorder(self.monitor, self._module_called, self.gradient_call)
                self._recorders.add(thread.recorder)
            if thread.compiled_call is None:
                thread.recorder.attach()
        elif thread.recorder is not None:
            thread.recorder.close()
            thread.recorder = None

    def close(self) -> None:
        for recorder in list(self._recorders):
            recorder.close()
        self._thread.recorder = None

    def untraced(self) -> AbstractContextManager[object]:
        return self.recorder.lifted() if self.recorder else nullcontext()

    def compiler_switched(self, caller: FrameType, is_on: bool) -> None:
        """The trace is off from the start of the outermost compiled call to its end."""
        thread = self._thread
        if thread.compiled_call is None and is_on:
            thread.compiled_call = caller
            if thread.recorder:
                thread.recorder.leave_to_compiler()
        elif thread.compiled_call is caller:
            thread.compiled_call = None
            self.follow_schedule()

    def gradient_call(self, call: GradientCall, run: Callable[[], Any]) -> Any:
        self._thread.in_call = True
        try:
            with self.recorder.pause() if self.recorder else nullcontext():
                result, is_step = self._observe(call, run)
                if self.recorder and not call.stores:
                    self.recorder.safely(self.recorder.record_gradients, call.roots, result)
        finally:
            self._thread.in_call = False
        if not is_step:
            self.monitor.pass_over()
        else:
            if self.recorder:
                self.recorder.end_step()
            try:
                self.monitor.step()
            finally:
                with self.monitor.guard():
                    self.follow_schedule()
        return result

    def optimizer_stepped(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._note_update(optimizer)

    @internals.beyond_compiler
    def _note_update(self, optimizer: Any) -> None:
        observed = self._thread.observed
        if self.is_listening and (observed or optimizer not in self._roster.optimizers):
            with self.monitor.guard():
                with self._lock, self.recorder.pause() if self.recorder else nullcontext():
                    held = tensors_held_by(optimizer) or []
                    if any(map(internals.is_dry, held)):
                        return
                    self._roster.optimizers.add(optimizer)
                    self._roster.claim(held)
                    self._tell_held(optimizer, self._roster.enrol(held), observed)
                self.follow_schedule()

    def _module_called(self, module: Any, is_outermost: bool) -> None:
        if is_outermost and type(module).__hash__ is not None:
            self._roster.called.add(module)
        if internals.is_fsdp(module) and torch.is_grad_enabled() and (ranks := self._job()):
            parts = [part for part, _ in internals.sharded_parameters(module.modules())]
            ranks.before_gather(module, self._roster.enrol(parts))

    def _job(self) -> Ranks | None:
        if not internals.is_distributed():
            return None
        self._ranks = self._ranks or Ranks(self.monitor)
        return self._ranks

    def _observe(self, call: GradientCall, run: Callable[[], Any]) -> tuple[Any, bool]:
        """Make the call, and say whether it was a step."""
        monitor, step = self.monitor, None
        with ExitStack() as hooks:
            is_step = False
            with monitor.guard(), self._own_work():
                is_step = self._is_step(call)
                step = self._begin(call, hooks) if is_step else None
            try:
                result = run()
            except Exception as error:
                with monitor.guard(), self._own_work():
                    if is_step:
                        self._explain(step or EagerStep(call, self._roster, None), error)
                raise
        with monitor.guard(), self._own_work():
            if is_step:
                self._finish(call, step, result)
        return result, is_step or monitor.paused

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        with self._lock, internals.outside_transforms():
            yield

    def _is_step(self, call: GradientCall) -> bool:
        """In training, a recorded derivative by the input is part of the forward pass."""
        if any(map(internals.is_dry, call.roots)):
            return False
        if not call.is_recorded or any(map(self._roster.is_parameter, call.inputs or ())):
            return True
        if not self._roster.has_trained:
            self._roster.enrol(filter(self._roster.is_parameter, leaves_behind(call.roots)))
            self._roster.has_trained = self._roster.held() is not None
        return not self._roster.has_trained

    def _explain(self, step: EagerStep, error: Exception) -> None:
        if self._ranks and self._ranks.has_told_mismatch():
            return
        observation = step.failure(error)
        if observation and observation.parameters:
            self.monitor.raised(observation, error)

    def _begin(self, call: GradientCall, hooks: ExitStack) -> EagerStep | None:
        ranks = self._job() if call.stores else None
        step = None
        if self.monitor.checking or (ranks and ranks.is_due):
            step = EagerStep(call, self._roster, self.recorder)
            hooks.enter_context(step.hooked())
        if ranks:
            ranks.before_backward(call, step, self.recorder)
        return step

    def _finish(self, call: GradientCall, step: EagerStep | None, result: Any) -> None:
        if step is None and call.stores and any(tensor.grad is not None for tensor in self._thread.unreached):
            step = EagerStep(call, self._roster, None)  # A rare expert has had its turn.
        self._thread.observed = step is not None
        if step is None or not step.tensors:
            return
        gradients = step.gradients(result)
        if self._ranks and call.stores:
            gradients = self._ranks.whole_gradients(step, gradients)
        trained = [name for name, gradient in gradients.items() if gradient and name not in step.inputs]
        self._roster.has_trained |= bool(trained) and not step.inputs
        self._tell_optimizers(step, trained)
        self.monitor.inputs(step.inputs)
        self.monitor.fixed(self._roster.fixed(step.inventory, trained))
        requested = call.inputs is not None
        self.monitor.observe(
            step.observation(gradients), requested=requested, scaled=self._roster.scales_loss
        )
        waiting = self.monitor.waiting
        self._thread.unreached = [
            t
            for name, t in step.tensors.items()
            if call.stores and name in waiting and name not in step.inputs and t.grad is None
        ]

    def _tell_optimizers(self, step: EagerStep, trained: list[str]) -> None:
        held = self._roster.held() or ()
        unheld = {name for name in trained if id(step.tensors[name]) not in held}
        if not unheld <= self._unheld:  # Their optimizer may be new, and about to take its first step.
            self._unheld |= unheld
            self._roster.enrol((), again=True)
        for optimizer in self._roster.optimizers:
            self._tell_held(optimizer, step.inventory, stepped=False)

    def _tell_held(self, optimizer: Any, inventory: Inventory, stepped: bool) -> None:
        held = set(map(id, tensors_held_by(optimizer) or ()))
        names = [name for name, tensor in inventory.tensors.items() if id(tensor) in held]
        self.monitor.optimizer(names, stepped=stepped)
