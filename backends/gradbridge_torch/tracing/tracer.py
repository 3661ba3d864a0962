"""The function mode that sees each call of a forward pass and hands it to the recorder."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradbridge.plugin import Nudge
from gradbridge_torch import internals
from gradbridge_torch.tracing import rules
from gradbridge_torch.tracing.places import Places, called_by_sample, called_by_torch
from gradbridge_torch.tracing.recorder import SAMPLING, Reason, Recorder, Source
from gradbridge_torch.tracing.rules import Kind, Rule
from gradbridge_torch.tracing.values import UPDATE, tensors_in

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_MAX_RULES = 10_000
_rules: dict[Any, Rule] = {}
_FIRST_ORDER = Reason(
    "not_recorded",
    "autograd.grad does not record how its result was computed, unless it is asked to.",
    "pass create_graph=True.",
)
_COLLECTIVE = Reason(
    "not_recorded",
    "The collectives of torch.distributed move values and record no gradient.",
    "put this rank's own tensor back into the result, or use a differentiable collective.",
)


class Tracer(torch.overrides.TorchFunctionMode):
    """Subclasses decide what a fault of the tracer means, and what a call may change."""

    def __init__(self, places: Places, nudge: Nudge | None = None) -> None:
        super().__init__()
        self.places, self.nudge = places, nudge
        self.recorder = Recorder(places)
        self.closed_over: list[Source] | None = None
        """Inside a custom Function, all that its forward method reads. Nothing else is recorded there."""
        self.reentrant = False
        """A backward pass may start others, which reach parameters that the autograd graph does not show."""
        self.inlines_checkpoints = False
        """Run the code of a reentrant checkpoint directly, since hooks cannot reach into one."""
        self.communicates = False

    @property
    def paused(self) -> bool:
        return False

    def failed(self, error: Exception) -> None:
        """Recording raised. The user's own errors never come here."""
        raise error

    def entering(self, module: Any) -> None:
        """A module is about to be called."""

    def must_not_enter(self, module: Any) -> bool:
        """Whether a module has to run with the function mode off, as one operation."""
        return False

    def changing(self, tensors: Sequence[Any]) -> None:
        """The values of these tensors may be about to change."""

    def replacing(self, tensor: Any) -> None:
        """The memory or the flags of a tensor are about to be replaced."""

    def drawing(self, generator: Any) -> None:
        """A random generator is about to be used."""

    def created(self, parameter: Any) -> None:
        """A new parameter exists."""

    def follows_data(self) -> bool:
        """Whether operations on plain data belong in the graph."""
        return self.recorder.probe is not None

    def __torch_function__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        rule = _rules.get(func)
        if rule is None:
            rule = rules.rule_for(func)
            if len(_rules) < _MAX_RULES:
                _rules[func] = rule
        if rule.kind is Kind.METADATA or self.paused:
            return func(*args, **kwargs) if kwargs else func(*args)
        return getattr(self, _HANDLERS[rule.kind])(rule, func, args, kwargs or {})

    def safely(self, record: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return record(*arguments)
        except Exception as error:
            self.failed(error)
            return None

    def sources(self, values: Sequence[Any]) -> list[Source]:
        """The tensors among some values that the graph knows, less any optimizer's work."""
        return [source for source in self.recorder.sources(_plain(values)) if source.node != UPDATE]

    def _operation(self, rule: Rule, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        before = self.safely(self._before, rule, args, kwargs)
        result = func(*args, **kwargs)
        if before is not None:
            self.safely(self._after, *before, result)
        return result

    def _before(self, rule: Rule, args: Arguments, kwargs: Keywords) -> tuple[Any, ...] | None:
        values = (*args, *(value for key, value in kwargs.items() if key != "out")) if kwargs else args
        inputs = _plain(values)
        targets: Sequence[Any] = ()
        if kwargs or rule.writes or rule.op in rules.UPDATES_STATISTICS:
            rule, targets = self._side_effects(rule, values, kwargs, inputs)
        read = inputs[rule.reads] if rule.reads else inputs
        sources = self.recorder.sources(read)
        if self.closed_over is not None:
            self.closed_over += [source for source in sources if source.live]
            return None
        probe = self.recorder.probe
        if probe and (sources or self.follows_data()):
            sources = probe.with_data(
                read, sources, [v for v in values if type(v) is float and math.isinf(v)]
            )
        elif not sources:
            return None
        return rule, inputs, sources, targets

    def _side_effects(
        self, rule: Rule, values: Arguments, kwargs: Keywords, inputs: list[Any]
    ) -> tuple[Rule, Sequence[Any]]:
        """The rule as the keywords amend it, and the tensors that the call writes its result to."""
        if kwargs.get("generator") is not None:
            self.drawing(kwargs["generator"])
        if kwargs.get("rounding_mode"):
            rule = rule._replace(cut="non_differentiable")
        if rule.op in rules.UPDATES_STATISTICS:
            self.changing([tensor for tensor in inputs[1:] if not tensor.requires_grad])
        elif kwargs.get("max_norm") is not None:
            self.changing(inputs)
        if kwargs.get("out") is not None:
            targets = _plain([kwargs["out"]])
        else:
            targets = _plain(values[:1]) if rule.writes or kwargs.get("inplace") else []
        if targets:
            self.changing(targets)
        return rule, targets

    def _after(
        self, rule: Rule, inputs: list[Any], sources: list[Source], targets: Sequence[Any], result: Any
    ) -> None:
        recorder = self.recorder
        outputs = targets or _plain((result,))
        if any(source.node == UPDATE for source in sources):
            if not any(output.grad_fn for output in outputs):
                recorder.mark_update(
                    [output for output in outputs if not (targets and self._is_state(output))]
                )
                return
            sources = [source for source in sources if source.node != UPDATE]
        if rule.role == "quotient" and not (sources and sources[0].tensor is inputs[0]):
            rule = rule._replace(role=None)
        elif rule.op == "sgn" and not inputs[0].is_complex():
            rule = rule._replace(cut="non_differentiable")
        if rule.paired:
            for position, output in enumerate(outputs):
                own = {id(tensor) for tensor in inputs[position :: len(outputs)]}
                shared = len(inputs) % len(outputs)
                mine = [source for source in sources if shared or id(source.tensor) in own]
                self._record(rule, inputs, mine, [output], bool(targets))
        else:
            self._record(rule, inputs, sources, outputs, bool(targets))

    def _record(
        self, rule: Rule, inputs: list[Any], sources: list[Source], outputs: Sequence[Any], in_place: bool
    ) -> None:
        recorder = self.recorder
        if in_place:
            for target in outputs:
                recorder.write(rule, sources, target)
            return
        known = set(map(id, inputs))
        outputs = [output for output in outputs if id(output) not in known]  # A no-op returns its input.
        if outputs:
            recorder.operation(rule, sources, outputs)
            if rule.op in rules.NO_RULE_FOR_FIRST and sources[0].tensor is inputs[0] and sources[0].live:
                recorder.sever(sources[0].node, len(recorder.graph) - 1, Reason("no_gradient_rule"))

    def _is_state(self, tensor: Any) -> bool:
        return self.recorder.values.known_leaf(tensor) is not None

    def _escape(self, rule: Rule, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if rule.op in rules.SHARES_MEMORY:
            self.changing(args[:1])
        value = func(*args, **kwargs)
        if self.closed_over is not None or (rule.op == "bool" and called_by_torch(sys._getframe())):
            return value
        for source in self.safely(self.sources, args) or ():
            number = self.safely(self.recorder.escape, rule.op, source.node)
            if self.nudge and rule.op != "dlpack":
                value = self.nudge(number, value)
        return value

    def _grad_mode(self, rule: Rule, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if torch.is_grad_enabled() and not args[0]:
            self.safely(self.switch_off)
        return func(*args, **kwargs)

    def switch_off(self) -> None:
        sampling = called_by_sample(sys._getframe())
        self.recorder.switched_off = (
            SAMPLING if sampling else Reason("not_recorded", scope=self.places.here())
        )

    def _get_grad(self, rule: Rule, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        gradient = func(*args)
        if gradient is not None and gradient.grad_fn is None:
            self.recorder.mark_update([gradient])
        return gradient

    def _set_data(self, rule: Rule, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        self.replacing(args[0])
        func(*args)
        self.safely(self._record_new_data, rule, *args)

    def _record_new_data(self, rule: Rule, target: Any, value: Any) -> None:
        recorder, sources = self.recorder, self.sources([value])
        if self.closed_over is None and sources and not recorder.only_adjusts(target, sources):
            own = self.sources([target])
            node = recorder.add(rule, self.places.here(), sources, target, Reason("state_write"))
            for source in own:
                recorder.graph.connect(source.node, node)
            recorder.values.bind(target, node)

    def _set_requires_grad(self, rule: Rule, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        self.replacing(args[0])
        return func(*args, **kwargs)

    def _grad(self, rule: Rule, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        gradients = func(*args, **kwargs)
        self.safely(self.record_gradients, args[0], gradients)
        return gradients

    def record_gradients(self, outputs: Any, gradients: Sequence[Any]) -> None:
        """Record the results of an `autograd.grad` that is part of the forward pass."""
        if self.closed_over is not None:
            return
        recorder, location = self.recorder, self.places.here()
        for gradient in _plain(gradients):
            if gradient.grad_fn is not None:
                node = recorder.values.history.adopt(gradient, location)
            else:
                node = recorder.add(Rule("grad"), location, self.sources([outputs]), gradient, _FIRST_ORDER)
            recorder.values.bind(gradient, node)

    def _backward(self, rule: Rule, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        return func(*args, **kwargs)

    def _collective(self, rule: Rule, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        self.communicates = True
        self.changing(_plain(args[:1]))
        result = func(*args, **kwargs)
        if self.closed_over is None:
            self.safely(self._record_collective, rule, args)
        return result

    def _record_collective(self, rule: Rule, args: Arguments) -> None:
        if sources := self.sources(args[1:2]):
            for target in _plain(args[:1]):
                node = self.recorder.add(rule, self.places.here(), sources, target, _COLLECTIVE)
                self.recorder.values.written(target, node, carries_gradient=False)


_HANDLERS = {kind: f"_{kind.name.lower()}" for kind in Kind}


def _plain(values: Sequence[Any]) -> list[Any]:
    tensors = tensors_in(values)
    return [internals.unwrapped(tensor) for tensor in tensors] if internals.in_transform() else tensors
