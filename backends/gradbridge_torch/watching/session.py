"""What happens around each gradient call and each optimizer step of a watched script."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from gradbridge.plugin import Monitor
from gradbridge_torch import internals
from gradbridge_torch.distributed.peers import is_initialised
from gradbridge_torch.inventory import Inventory, tensors_held_by
from gradbridge_torch.watching.ranks import Ranks
from gradbridge_torch.watching.roster import Roster
from gradbridge_torch.watching.step import Call, Step
from gradbridge_torch.watching.trace import ScriptTracer


class Session:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.tracer: ScriptTracer | None = None
        self.in_compiled_code = False
        self._roster = Roster()
        self._ranks: Ranks | None = None
        self._process = os.getpid()
        self._in_call = False
        self._observed = False
        self._unreached: list[Any] = []
        self._unheld: set[str] = set()

    @property
    def is_listening(self) -> bool:
        """A reentrant checkpoint makes gradient calls of its own, and a forked worker is not the script."""
        return (
            not (self._in_call or self.monitor.paused or internals.in_transform())
            and os.getpid() == self._process
        )

    def follow_schedule(self) -> None:
        """Start or end the trace, as the monitor wishes."""
        if self.monitor.tracing:
            self.tracer = self.tracer or ScriptTracer(self.monitor, self._module_called)
            if not self.in_compiled_code:
                self.tracer.attach()
        else:
            self.stop_tracing()

    def stop_tracing(self) -> None:
        tracer, self.tracer = self.tracer, None
        if tracer is not None:
            tracer.detach()

    def gradient_call(self, call: Call, run: Callable[[], Any]) -> Any:
        self._in_call = True
        try:
            with self.tracer.pause() if self.tracer else nullcontext():
                result, is_step = self._observe(call, run)
                if self.tracer and not call.stores:
                    self.tracer.safely(self.tracer.record_gradients, call.roots, result)
        finally:
            self._in_call = False
        if is_step:
            if self.tracer:
                self.tracer.end_step()
            try:
                self.monitor.step()
            finally:
                with self.monitor.guard():
                    self.follow_schedule()
        return result

    def optimizer_stepped(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self.is_listening:
            return
        if self._observed or optimizer not in self._roster.optimizers:
            with self.monitor.guard():
                with self.tracer.pause() if self.tracer else nullcontext():
                    self._roster.optimizers.add(optimizer)
                    self._tell_held(
                        optimizer, self._roster.enrol(tensors_held_by(optimizer) or ()), self._observed
                    )
                self.follow_schedule()

    def _module_called(self, module: Any, is_outermost: bool) -> None:
        if is_outermost and type(module).__hash__ is not None:
            self._roster.called.add(module)
        if internals.is_fsdp(module) and torch.is_grad_enabled() and (ranks := self._job()):
            parts = [part for part, _ in internals.sharded_parameters(module.modules())]
            ranks.before_gather(module, self._roster.enrol(parts))

    def _job(self) -> Ranks | None:
        if not is_initialised():
            return None
        self._ranks = self._ranks or Ranks(self.monitor)
        return self._ranks

    def _observe(self, call: Call, run: Callable[[], Any]) -> tuple[Any, bool]:
        """Make the call, and say whether it was a step."""
        monitor, step = self.monitor, None
        if call.inputs is not None and not any(tensor.is_leaf for tensor in call.inputs):
            return run(), False
        with ExitStack() as hooks:
            with monitor.guard():
                step = self._begin(call, hooks)
            try:
                result = run()
            except Exception as error:
                with monitor.guard():
                    self._explain(step or Step(call, self._roster, None), error)
                raise
        with monitor.guard():
            return result, self._finish(call, step, result)
        return result, True

    def _explain(self, step: Step, error: Exception) -> None:
        if self._ranks and self._ranks.has_told_mismatch():
            return
        observation = step.failure(error)
        if observation and observation.parameters:
            self.monitor.raised(observation, error)

    def _begin(self, call: Call, hooks: ExitStack) -> Step | None:
        ranks = self._job() if call.stores else None
        step = None
        if self.monitor.checking or (ranks and ranks.is_due):
            step = Step(call, self._roster, self.tracer)
            hooks.enter_context(step.hooked())
        if ranks:
            ranks.before_backward(call, step, self.tracer)
        return step

    def _finish(self, call: Call, step: Step | None, result: Any) -> bool:
        if step is None and call.stores and any(tensor.grad is not None for tensor in self._unreached):
            step = Step(call, self._roster, None)  # A rare expert has had its turn.
        if step is None:
            is_step = call.inputs is None or any(map(self._roster.is_parameter, call.inputs))
            self._observed &= not is_step
            return is_step
        if not step.tensors:
            return False
        gradients = step.gradients(result)
        if self._ranks and call.stores:
            gradients = self._ranks.whole_gradients(step, gradients)
        self._tell_optimizers(step, [name for name, gradient in gradients.items() if gradient])
        requested = call.inputs is not None
        self.monitor.observe(
            step.observation(gradients), requested=requested, scaled=self._roster.scales_loss
        )
        waiting = self.monitor.waiting
        self._unreached = [
            t for name, t in step.tensors.items() if name in waiting and t.grad is None and call.stores
        ]
        self._observed = True
        return True

    def _tell_optimizers(self, step: Step, trained: list[str]) -> None:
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
