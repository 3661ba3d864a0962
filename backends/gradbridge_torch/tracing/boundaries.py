"""The calls that a function mode does not see: modules, custom Functions, and wrapping a tensor anew."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from gradbridge.plugin import intercept
from gradbridge_torch import internals
from gradbridge_torch.tracing.places import LOCATOR
from gradbridge_torch.tracing.recorder import Reason, Source
from gradbridge_torch.tracing.rules import Rule
from gradbridge_torch.tracing.tracer import Tracer
from gradbridge_torch.tracing.values import tensors_in

Original = Callable[..., Any]

_SCRIPTED = "Part of the model is TorchScript, whose operations no trace sees."
_REWRAPPED = Reason(
    "state_write",
    "Wrapping a tensor as a Parameter or Variable makes a new leaf, with no history.",
    "use the computed tensor itself. torch.func.functional_call runs a module on computed weights.",
)
_IDLE_CHECKPOINT = Reason(
    "not_recorded",
    "A reentrant checkpoint records only if a tensor argument requires grad, and only for tensors that it "
    "returns directly.",
    "pass use_reentrant=False.",
)
_CLOSED_OVER = Reason(
    "not_recorded",
    "A custom Function gives gradient only to the tensors that are arguments of apply.",
    "pass the tensor to apply as an argument of its own, and return its gradient from backward.",
)
_RETURNS_NONE = Reason(
    "stop_gradient",
    "The backward method of this custom Function returns None for that input.",
    "return one gradient for each argument of forward, in the same order.",
)


class Attachment:
    """Shows a tracer all that this thread does with tensors, between `attach` and `detach`."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.patches = ExitStack()

    def attach(self) -> None:
        tracer, stack = self._tracer, self.patches
        hooks = _Boundaries(tracer)
        stack.enter_context(internals.intercept_module_calls(hooks.call_module))
        stack.enter_context(intercept(torch.autograd.Function, "apply", hooks.apply_function))
        stack.enter_context(intercept(torch.nn.Parameter, "__new__", hooks.wrap))
        stack.enter_context(intercept(type(torch.autograd.Variable), "__call__", hooks.wrap))
        stack.enter_context(intercept(torch.inference_mode, "__enter__", hooks.enter_inference_mode))
        stack.callback(internals.set_mode, tracer, False)
        internals.set_mode(tracer, True)

    def detach(self) -> None:
        self.patches.close()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        if not internals.has_mode(self._tracer):
            yield
            return
        self.detach()
        try:
            yield
        finally:
            self.attach()


class _Boundaries:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def _record(self, record: Callable[..., Any], *arguments: Any) -> Any:
        with internals.unobserved():
            return self.tracer.safely(record, *arguments)

    def _is_idle(self) -> bool:
        return self.tracer.paused or self.tracer.closed_over is not None

    def call_module(self, original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracer = self.tracer
        if tracer.paused:
            return original(module, *args, **kwargs)
        tracer.entering(module)
        if isinstance(module, torch.jit.ScriptModule):
            tracer.recorder.graph.blind = _SCRIPTED
        places = tracer.places
        outer = places.inside
        places.inside = LOCATOR.entering(places.path_of(module), outer)
        try:
            return original(module, *args, **kwargs)
        finally:
            places.inside = outer
            if outer is None:
                tracer.left(module)

    def enter_inference_mode(self, original: Original, context: Any) -> Any:
        if not self.tracer.paused and torch.is_grad_enabled():
            self._record(self.tracer.switch_off)
        return original(context)

    def wrap(self, original: Original, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        wrapped = original(kind, *args, **kwargs)
        with internals.unobserved():
            self.tracer.created(wrapped)
        if not self._is_idle():
            self._record(self._record_wrap, kind, (*args, *kwargs.values()), wrapped)
        return wrapped

    def _record_wrap(self, kind: type, arguments: Sequence[Any], wrapped: Any) -> None:
        tracer = self.tracer
        if sources := tracer.sources(arguments):
            node = tracer.recorder.add(
                Rule(kind.__name__), tracer.places.here(), sources, wrapped, _REWRAPPED
            )
            tracer.recorder.values.add_leaf(wrapped, node)

    def apply_function(self, original: Original, function: type, /, *args: Any, **kwargs: Any) -> Any:
        tracer = self.tracer
        if self._is_idle() or internals.in_transform():
            return original(function, *args, **kwargs)
        if function is CheckpointFunction and torch.is_grad_enabled():
            return self._checkpoint(original, *args)
        values = (*args, *kwargs.values())
        sources = self._record(tracer.sources, [v for v in values if isinstance(v, torch.Tensor)]) or []
        read: list[Source] = []
        tracer.closed_over = read
        try:
            result = original(function, *args, **kwargs)
        finally:
            tracer.closed_over = None
        self._record(self._record_function, function.__name__, values, sources, read, result)
        return result

    def _record_function(
        self, name: str, values: Sequence[Any], sources: list[Source], read: list[Source], result: Any
    ) -> None:
        recorder = self.tracer.recorder
        given = {source.node for source in sources}
        closed_over = {source.node for source in read} - given
        outputs = tensors_in([result])
        if not (outputs and (sources or closed_over)):
            return
        first = len(recorder.graph)
        recorder.operation(Rule(name), sources, outputs)
        nodes = range(first, len(recorder.graph))
        # A Function that is handed code may run it again in its backward method, as checkpoints do.
        reruns = any(callable(value) or _holds_code(value) for value in values)
        self.tracer.reentrant |= bool(closed_over)
        for node, output in zip(nodes, outputs, strict=True):
            for source in closed_over:
                if reruns and (output.requires_grad or recorder.replayed):
                    recorder.graph.connect(source, node)
                else:
                    recorder.cut(source, node, _IDLE_CHECKPOINT if reruns else _CLOSED_OVER)
        function = next((output.grad_fn for output in outputs if output.grad_fn is not None), None)
        if function is not None and not reruns:
            self._notice_dropped_gradients(function, values, sources, nodes)

    def _notice_dropped_gradients(
        self, function: Any, values: Sequence[Any], sources: list[Source], nodes: range
    ) -> None:
        live = {id(source.tensor): source.node for source in sources if source.live}
        inputs = [live.get(id(value)) for value in values if isinstance(value, torch.Tensor)]
        recorder = self.tracer.recorder

        def notice(sent: Sequence[Any], arrived: Sequence[Any]) -> None:
            if any(gradient is not None for gradient in arrived):
                served = {
                    source for source, gradient in zip(inputs, sent, strict=False) if gradient is not None
                }
                for source in set(inputs) - served:
                    for node in nodes if source is not None else ():
                        recorder.sever(source or 0, node, _RETURNS_NONE)

        function.register_hook(notice)

    def _checkpoint(self, original: Original, run: Original, preserve_rng: bool, /, *args: Any) -> Any:
        """Follow the inside of a reentrant checkpoint as its backward pass will see it."""
        tracer, recorder = self.tracer, self.tracer.recorder
        if tracer.inlines_checkpoints and any(getattr(arg, "requires_grad", False) for arg in args):
            return run(*args)
        tracer.reentrant = True
        inner: list[list[Source]] = []
        outer_scope = recorder.switched_off

        def run_followed(*inputs: Any) -> Any:
            if inner:  # The second run, in the backward pass.
                return run(*inputs)
            inner.append([])
            with self._replayed():
                outputs = run(*inputs)
            inner[:] = [
                self._record(tracer.sources, [output]) or [] for output in tensors_in([outputs])
            ] or inner
            return outputs

        result = original(CheckpointFunction, run_followed, preserve_rng, *args)
        recorder.switched_off = outer_scope
        self._record(self._record_checkpoint, inner, result)
        inner[:] = [[]]
        return result

    def _record_checkpoint(self, inner: list[list[Source]], result: Any) -> None:
        recorder = self.tracer.recorder
        for sources, output in zip(inner, tensors_in([result]), strict=False):
            reason = None if output.grad_fn is not None else _IDLE_CHECKPOINT
            node = recorder.add(Rule("checkpoint"), self.tracer.places.here(), sources, output, reason)
            recorder.values.bind_result(output, node)

    @contextmanager
    def _replayed(self) -> Iterator[None]:
        """Autograd is off already, so the user's own no_grad blocks have to be counted."""
        recorder, outer = self.tracer.recorder, []

        def enter(original: Original, context: Any) -> Any:
            if recorder.replayed:
                self._record(self.tracer.switch_off)
            outer.append(recorder.replayed)
            recorder.replayed = False
            return original(context)

        def leave(original: Original, *arguments: Any) -> Any:
            recorder.replayed = outer.pop()
            return original(*arguments)

        recorder.replayed = True
        try:
            with intercept(torch.no_grad, "__enter__", enter), intercept(torch.no_grad, "__exit__", leave):
                yield
        finally:
            recorder.replayed = False


def _holds_code(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(map(callable, value))
