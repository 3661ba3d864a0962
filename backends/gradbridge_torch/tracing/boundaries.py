"""The calls that a function mode does not see: modules, custom Functions, and wrapping a tensor anew."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from gradbridge.plugin import Reason, call_from
from gradbridge_torch import internals
from gradbridge_torch.internals import routing
from gradbridge_torch.tracing import application
from gradbridge_torch.tracing.places import LOCATOR
from gradbridge_torch.tracing.recorder import Recorder
from gradbridge_torch.tracing.rules import Rule
from gradbridge_torch.tracing.values import Source, tensors_in

Original = Callable[..., Any]

# Below this many modules, stand-ins would bring a recursive model nearer to Python's recursion limit.
_MAX_DEPTH_WITH_STAND_INS = 12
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
    """Shows a recorder all that this thread does with tensors, between `attach` and `detach`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.patches, self.hooks = ExitStack(), _Boundaries(recorder)

    def attach(self) -> None:
        recorder, stack, hooks = self._recorder, self.patches, self.hooks
        # These two nest deeply or call the modules themselves, and so go without `recorder.hook`.
        stack.enter_context(routing.intercept_module_calls(hooks.call_module))
        stack.enter_context(routing.route(torch.nn.DataParallel, "parallel_apply", hooks.apply_replicas))
        stack.enter_context(application.routed(recorder.hook(hooks.apply_function)))
        for owner, name, around in (
            (torch.nn.Parameter, "__new__", hooks.wrap),
            (type(torch.autograd.Variable), "__call__", hooks.wrap),
            (torch.inference_mode, "__enter__", hooks.enter_inference_mode),
        ):
            stack.enter_context(routing.route(owner, name, recorder.hook(around)))
        stack.callback(internals.set_mode, recorder, False)
        internals.set_mode(recorder, True)

    def detach(self) -> None:
        self.patches.close()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        if not internals.has_mode(self._recorder):
            yield
            return
        self.detach()
        try:
            yield
        finally:
            self.attach()


class _Boundaries:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._depth = 0

    def _record(self, record: Callable[..., Any], *arguments: Any) -> Any:
        with internals.unobserved():
            return self.recorder.safely(record, *arguments)

    def _is_idle(self) -> bool:
        return self.recorder.paused or self.recorder.closed_over is not None

    def call_module(self, original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if recorder.paused:
            return original(module, *args, **kwargs)
        recorder.entering(module)
        if isinstance(module, torch.jit.ScriptModule):
            recorder.builder.graph.blind = _SCRIPTED
        places = recorder.places
        outer = places.inside
        places.inside = LOCATOR.entering(places.path_of(places.originals.get(id(module), module)), outer)
        self._depth += 1
        try:
            if self._depth > _MAX_DEPTH_WITH_STAND_INS:
                return original(module, *args, **kwargs)
            return call_from(sys._getframe(), original, (module, *args), kwargs)
        finally:
            self._depth -= 1
            places.inside = outer
            if outer is None:
                recorder.left(module)

    def apply_replicas(
        self, original: Original, wrapper: Any, replicas: Any, inputs: Any, kwargs: Any
    ) -> Any:
        """DataParallel gives each replica a thread, where no trace sees it. A lone one runs in this one."""
        if self.recorder.paused or not replicas:
            return original(wrapper, replicas, inputs, kwargs)
        places, outputs = self.recorder.places, []
        calls = zip(replicas, inputs, kwargs or [{}] * len(replicas), wrapper.device_ids, strict=False)
        for replica, *call in calls:
            pairs = zip(replica.modules(), wrapper.module.modules(), strict=False)
            places.originals = {id(copy): module for copy, module in pairs}
            try:
                outputs += torch.nn.parallel.parallel_apply([replica], *([each] for each in call))
            finally:
                places.originals = {}
        return outputs

    def enter_inference_mode(self, original: Original, context: Any) -> Any:
        if not self.recorder.paused and torch.is_grad_enabled():
            self._record(self.recorder.switch_off)
        return original(context)

    def wrap(self, original: Original, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        wrapped = original(kind, *args, **kwargs)
        with internals.unobserved():
            self.recorder.created(wrapped)
        if not self._is_idle():
            self._record(self._record_wrap, kind, (*args, *kwargs.values()), wrapped)
        return wrapped

    def _record_wrap(self, kind: type, arguments: Sequence[Any], wrapped: Any) -> None:
        recorder = self.recorder
        if sources := recorder.sources(arguments):
            node = recorder.builder.add(
                Rule(kind.__name__), recorder.places.here(), sources, wrapped, _REWRAPPED
            )
            recorder.builder.values.add_leaf(wrapped, node)

    def apply_function(self, original: Original, function: type, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        if self._is_idle() or internals.in_transform():
            return original(function, *args, **kwargs)
        if function is CheckpointFunction and torch.is_grad_enabled():
            return self._checkpoint(original, *args)
        values = (*args, *kwargs.values())
        sources = self._record(recorder.sources, [v for v in values if isinstance(v, torch.Tensor)]) or []
        read: list[Source] = []
        recorder.closed_over = read
        try:
            result = original(function, *args, **kwargs)
        finally:
            recorder.closed_over = None
        if internals.is_broadcast(function):
            self._record(self._record_copies, values, sources, result)
        else:
            self._record(self._record_function, function.__name__, values, sources, read, result)
        return result

    def _record_copies(self, values: Sequence[Any], sources: list[Source], copies: Sequence[Any]) -> None:
        """DataParallel copies all parameters in one call, a device at a time."""
        by_tensor = {id(source.tensor): source for source in sources}
        for tensor, copy in zip(cycle(v for v in values if isinstance(v, torch.Tensor)), copies):
            if id(tensor) in by_tensor:
                self.recorder.builder.operation(
                    Rule("broadcast", role="scale"), [by_tensor[id(tensor)]], [copy]
                )

    def _record_function(
        self, name: str, values: Sequence[Any], sources: list[Source], read: list[Source], result: Any
    ) -> None:
        builder = self.recorder.builder
        given = {source.node for source in sources}
        closed_over = {source.node for source in read} - given
        outputs = tensors_in([result])
        if not (outputs and (sources or closed_over)):
            return
        first = len(builder.graph)
        builder.operation(Rule(name), sources, outputs)
        nodes = range(first, len(builder.graph))
        # A Function that is handed code may run it again in its backward method, as checkpoints do.
        reruns = any(callable(value) or _holds_code(value) for value in values)
        self.recorder.reentrant |= bool(closed_over)
        for node, output in zip(nodes, outputs, strict=True):
            for source in closed_over:
                if reruns and (output.requires_grad or builder.replayed):
                    builder.graph.connect(source, node)
                else:
                    builder.cut(source, node, _IDLE_CHECKPOINT if reruns else _CLOSED_OVER)
        function = next((output.grad_fn for output in outputs if output.grad_fn is not None), None)
        if function is not None and not reruns:
            self._notice_dropped_gradients(function, values, sources, nodes)

    def _notice_dropped_gradients(
        self, function: Any, values: Sequence[Any], sources: list[Source], nodes: range
    ) -> None:
        live = {id(source.tensor): source.node for source in sources if source.live}
        inputs = [live.get(id(value)) for value in values if isinstance(value, torch.Tensor)]
        builder = self.recorder.builder

        def notice(sent: Sequence[Any], arrived: Sequence[Any]) -> None:
            if any(gradient is not None for gradient in arrived):
                served = {
                    source for source, gradient in zip(inputs, sent, strict=False) if gradient is not None
                }
                for source in set(inputs) - served:
                    for node in nodes if source is not None else ():
                        builder.graph.sever(source or 0, node, _RETURNS_NONE)

        function.register_hook(notice)

    def _checkpoint(self, original: Original, run: Original, preserve_rng: bool, /, *args: Any) -> Any:
        """Follow the inside of a reentrant checkpoint as its backward pass will see it."""
        recorder, builder = self.recorder, self.recorder.builder
        if recorder.inlines_checkpoints and any(getattr(arg, "requires_grad", False) for arg in args):
            return run(*args)
        recorder.reentrant = True
        inner: list[list[Source]] = []
        outer_scope = builder.switched_off

        def run_followed(*inputs: Any) -> Any:
            if inner:  # The second run, in the backward pass.
                return run(*inputs)
            inner.append([])
            with self._replayed():
                outputs = run(*inputs)
            inner[:] = [
                self._record(recorder.sources, [output]) or [] for output in tensors_in([outputs])
            ] or inner
            return outputs

        result = original(CheckpointFunction, run_followed, preserve_rng, *args)
        builder.switched_off = outer_scope
        self._record(self._record_checkpoint, inner, result)
        inner[:] = [[]]
        return result

    def _record_checkpoint(self, inner: list[list[Source]], result: Any) -> None:
        builder = self.recorder.builder
        for sources, output in zip(inner, tensors_in([result]), strict=False):
            reason = None if output.grad_fn is not None else _IDLE_CHECKPOINT
            node = builder.add(Rule("checkpoint"), self.recorder.places.here(), sources, output, reason)
            builder.values.bind_result(output, node)

    @contextmanager
    def _replayed(self) -> Iterator[None]:
        """Autograd is off already, so the user's own no_grad blocks have to be counted."""
        builder, outer = self.recorder.builder, []

        def enter(original: Original, context: Any) -> Any:
            if builder.replayed:
                self._record(self.recorder.switch_off)
            outer.append(builder.replayed)
            builder.replayed = False
            return original(context)

        def leave(original: Original, *arguments: Any) -> Any:
            builder.replayed = outer.pop()
            return original(*arguments)

        builder.replayed = True
        try:
            with (
                routing.route(torch.no_grad, "__enter__", enter),
                routing.route(torch.no_grad, "__exit__", leave),
            ):
                yield
        finally:
            builder.replayed = False


def _holds_code(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(map(callable, value))
