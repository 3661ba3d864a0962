"""The hooks of a watched script, and what they share."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from gradbridge.plugin import Graph, Monitor, Observation, describe_error, intercept, log_fallback
from gradbridge_keras import optimizer_variables
from gradbridge_tensorflow import internals, state
from gradbridge_tensorflow.parameters import describe, is_variable
from gradbridge_tensorflow.tracing import places
from gradbridge_tensorflow.tracing.backward import Backward
from gradbridge_tensorflow.tracing.builder import Builder
from gradbridge_tensorflow.tracing.tapes import GradientCall, Tapes
from gradbridge_tensorflow.watching import compiled, sessions
from gradbridge_tensorflow.watching.calls import Request
from gradbridge_tensorflow.watching.eager import EagerSteps
from gradbridge_tensorflow.watching.intent import Intent
from gradbridge_tensorflow.watching.names import Names

Original = Callable[..., Any]

_FORWARD_MODE = "Forward-mode derivatives, from tf.autodiff.ForwardAccumulator, are not examined."


class _Depth(threading.local):
    working = False
    differentiating = False
    updating = False
    in_model = False


class Observer:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.names, self.intent = monitor, Names(), Intent()
        self.eager = EagerSteps(self)
        self.compiled = compiled.CompiledSteps(self)
        self.tapes = Tapes(self.eager.position, self.eager.opening)
        self._thread = _Depth()
        self._is_scaled = self._has_optimizer = self._is_tracing = False
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._by_hand: set[str] = set()
        self._lacking: Observation | None = None
        """The parameters to which the latest gradient call gave None, should an optimizer raise over them."""

    @contextmanager
    def hooked(self) -> Iterator[None]:
        hooks: dict[str, Original] = {
            "tape gradients": partial(self._tape_gradient, False),
            "jacobians": partial(self._tape_gradient, True),
            "batch jacobians": self._batch_jacobian,
            "forward derivatives": self._forward_derivative,
            **dict.fromkeys(internals.ASSIGNMENTS, self._assign),
            "symbolic gradients": self._symbolic_gradients,
            "graph calls": self.compiled.call,
            "session runs": sessions.SessionSteps(self).run,
        }
        if self.monitor.eager:
            hooks["function calls"] = self._uncompiled
        with ExitStack() as stack:
            stack.callback(lambda: self.monitor.fixed(self.intent.set_by_hand()))
            stack.callback(self.tapes.forget_calls)
            stack.callback(self.eager.stop)
            stack.enter_context(self.tapes.followed(all_threads=True))
            for what, around in hooks.items():
                stack.enter_context(internals.hook(what, around, all_threads=True))
            for method, around in {"minimize": self._explained, "apply_gradients": self._v1_apply}.items():
                stack.enter_context(intercept(tf.compat.v1.train.Optimizer, method, around, all_threads=True))
            self._follow_tracing()
            yield

    @property
    def is_working(self) -> bool:
        return self._thread.working

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Our work on one call of the script's. If it fails, only that call goes unseen."""
        try:
            yield
        except Exception as error:
            log_fallback("a call is not examined")
            self.monitor.caveat(f"A gradient call could not be examined: {describe_error(error)}")

    @contextmanager
    def working(self) -> Iterator[None]:
        """Our own use of TensorFlow, which neither the hooks nor the script's tapes should see."""
        was, self._thread.working = self._thread.working, True
        try:
            with self.attempt(), self.eager.unrecorded(), internals.stop_recording():
                yield
        finally:
            self._thread.working = was

    def request(self, call: GradientCall) -> Request:
        return Request.of(call, self.names, self.intent.owners)

    def observe(self, request: Request, graph: Graph | None, observations: Sequence[Observation]) -> None:
        self._lacking = None
        if not request.call.is_inner:  # An input needs no optimizer, and a cut before it has no excuse.
            self.hold(request.inputs, by_hand=True)
        with self.monitor.guard():
            for observation in observations:
                self.monitor.observe(observation, scaled=self._is_scaled)
        if lacking := request.lacking:
            parameters = [parameter for parameter in request.parameters() if parameter.name in lacking]
            self._lacking = Observation(parameters, graph, gradients={})
        if graph is not None and (others := request.unrequested(graph)):
            self.monitor.fixed(self.intent.fixed(others, request.sources, graph))
            is_frozen = self.intent.owners.is_frozen
            parameters = [describe(name, value, is_frozen(value)) for name, value in others.items()]
            self.monitor.observe(Observation(parameters, graph), requested=False)

    def asked_for_nothing(self, call: GradientCall) -> None:
        """The list of a model's trainable variables is empty if the whole model is frozen."""
        if tf.executing_eagerly():
            read = self.eager.variables_behind(call.targets)
        else:
            read = internals.variables_read(tf.compat.v1.get_default_graph())
        owners = self.intent.owners
        owners.look_for(read)
        weights = (owners.as_in_model(variable) for variable in read if owners.is_weight(variable))
        self._tell_frozen([each for each in weights if not each.trainable or owners.is_frozen(each)])

    def hold(self, names: Collection[str], *, by_hand: bool = False) -> None:
        """Updates by hand count only beside an optimizer, since those without a gradient are never seen."""
        self._has_optimizer |= not by_hand
        self._by_hand.update(names)
        if self._has_optimizer:
            self.monitor.optimizer(self._by_hand, stepped=False)
            self._by_hand = set()

    def settle(self, builder: Builder) -> None:
        if recorder := self.eager.recorder:
            recorder.settle(builder)

    def step(self) -> None:
        if names := self.intent.set_by_hand():
            self.monitor.fixed(names)
        self.monitor.step()
        if self.monitor.tracing != self._is_tracing:
            self._follow_tracing()

    def apply(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Around a Keras optimizer's update."""
        was, self._thread.updating = self._thread.updating, True
        try:
            if not self.monitor.checking and tf.executing_eagerly() and id(optimizer) in self._optimizers:
                return self._explained(original, optimizer, *args, **kwargs)
            if args and isinstance(args[0], Iterator):
                args = (list(args[0]), *args[1:])
            with self.monitor.guard():
                self._optimizers[id(optimizer)] = optimizer
                self.hold(self.names.of(_variables_given(optimizer, [*args, *kwargs.values()])))
            with self.eager.unrecorded() if not internals.is_recording() else ExitStack():
                return self._explained(original, optimizer, *args, **kwargs)
        finally:
            self._thread.updating = was

    def scale(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._is_scaled = True
        return original(*args, **kwargs)

    def fit(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        """With every weight frozen, `fit` makes no gradient call at all."""
        steps = self.monitor.steps
        result = original(model, *args, **kwargs)
        with self.attempt():
            if self.monitor.steps == steps and model.built and not model.trainable_weights:
                self._tell_frozen(model.weights)
        return result

    def model_call(self, original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._thread.in_model or (not self.monitor.tracing and tf.executing_eagerly()):
            return original(model, *args, **kwargs)
        if (is_taped := internals.is_recording()) and kwargs.get("training") is False:
            self.intent.evaluated(model)
        self._thread.in_model = True
        try:
            outputs = original(model, *args, **kwargs)
        finally:
            self._thread.in_model = False
        if not is_taped and tf.executing_eagerly():
            self.eager.called_outside_a_tape(model, outputs)
        return outputs

    def _tell_frozen(self, weights: Sequence[Any]) -> None:
        if named := dict(zip(self.names.of(weights), weights, strict=True)):
            parameters = [describe(name, weight, True) for name, weight in named.items()]
            self.monitor.observe(Observation(parameters, gradients={}))

    def _assign(self, original: Original, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
        if variable.trainable and not (self._thread.updating or self._thread.working or self.monitor.paused):
            self.intent.assigned(variable)
        return original(variable, *args, **kwargs)

    def _uncompiled(self, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.monitor.paused or not state.can_run_eagerly(function):
            return original(function, *args, **kwargs)
        return state.run_eagerly(function, args, kwargs)

    def _follow_tracing(self) -> None:
        self._is_tracing = self.monitor.tracing
        with self.monitor.guard():
            if self._is_tracing:
                self.eager.start()
            else:
                self.eager.stop()

    def _v1_apply(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """What an optimizer in a TF1 graph holds is settled when a session first runs it."""
        is_eager = tf.compat.v1.executing_eagerly_outside_functions() and not self.monitor.paused
        return (self.apply if is_eager else self._explained)(original, *args, **kwargs)

    def _explained(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except ValueError as error:
            if self._lacking is not None and "No gradients provided" in str(error):
                with self.monitor.guard():
                    self.monitor.raised(self._lacking, error)
            raise

    def _is_ignored(self) -> bool:
        return self._thread.working or self.monitor.paused or places.called_by_tensorflow()

    def _tape_gradient(
        self, is_jacobian: bool, original: Original, tape: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        def compute() -> Any:
            return original(tape, *args, **kwargs)

        given = dict(zip(("target", "sources", "option"), args, strict=False)) | kwargs
        target, sources = given.get("target"), given.get("sources")
        if self._is_ignored() or target is None or sources is None:
            return compute()
        self.monitor.pass_over()  # Unless it turns out to be a step.

        def begin() -> GradientCall:
            call = self.tapes.begin_call(tape, target, sources)
            call.is_plain, call.is_jacobian = len(given) == 2, is_jacobian
            return call

        if tf.executing_eagerly():
            return self.eager.gradient(compute, begin, tape, sources)
        return self._in_graph(compute, begin)

    def _batch_jacobian(self, original: Original, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("target", "source"), args, strict=False)) | kwargs
        return self._tape_gradient(
            True, lambda *_: original(tape, *args, **kwargs), tape, given.get("target"), given.get("source")
        )

    def _forward_derivative(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not self._is_ignored():
            self.monitor.caveat(_FORWARD_MODE)
            self.monitor.pass_over()
        return result

    def _symbolic_gradients(self, original: Original, ys: Any, xs: Any, *rest: Any, **more: Any) -> Any:
        # TensorFlow passes src_graph when it differentiates the body of a function or a loop.
        is_inner = self._thread.differentiating or more.get("src_graph") is not None
        if is_inner or tf.executing_eagerly() or self._is_ignored():
            return original(ys, xs, *rest, **more)
        options = dict(zip(internals.GRADIENT_OPTIONS, rest, strict=False)) | more

        def begin() -> GradientCall:
            call = self.tapes.begin_call(None, ys, xs)
            call.is_plain = options.get("grad_ys") is None and not options.get("stop_gradients")
            return call

        return self._in_graph(lambda: original(ys, xs, *rest, **more), begin)

    def _in_graph(self, compute: Callable[[], Any], begin: Callable[[], GradientCall]) -> Any:
        call = None
        with self.attempt():
            call = begin()
        if call is None:
            return compute()
        backward = Backward(Builder(), tolerant=False, observing=False)
        if recorder := self.eager.recorder:
            backward.aliases = recorder.backward.aliases
        was, self._thread.differentiating = self._thread.differentiating, True
        try:
            with backward.observed():
                results = compute()
        except Exception as error:
            with self.attempt():
                self._failed(call, backward, error)
            raise
        finally:
            self._thread.differentiating = was
        with self.attempt():
            request = self._request(call, tf.nest.flatten(results))
            if not call.sources:
                self.asked_for_nothing(call)
            # With a None the script may well raise before the graph ever runs.
            if request.lacking:
                graph = self._graph_so_far(request)
                self.observe(request, graph, request.structural(graph))
        return results

    def _request(self, call: GradientCall, results: list[Any]) -> Request:
        call.results = results
        call.sources = [sessions.variable_of(source) for source in call.sources]
        request = call.note = self.request(call)
        if request.sources:
            self.tapes.keep(call)
        return request

    def _graph_so_far(self, request: Request, builder: Builder | None = None) -> Graph:
        graph = tf.compat.v1.get_default_graph()
        if not graph.building_function:
            return sessions.builder_of(request, builder).graph
        return compiled.views_in(graph, self, builder)[id(request)]

    def _failed(self, call: GradientCall, backward: Backward, error: Exception) -> None:
        if backward.has_raised(error):
            request = self._request(call, [None] * len(call.sources))
            graph = self._graph_so_far(request, backward.builder)
            self.monitor.raised(backward.account(error, request.parameters(), graph), error)


def _variables_given(optimizer: Any, arguments: Sequence[Any]) -> list[Any]:
    """Keras 3 takes gradients and variables, or gradients alone. The others take pairs."""
    lists = [argument for argument in arguments if isinstance(argument, (list, tuple))]
    members = [each[1] if isinstance(each, (list, tuple)) else each for each in lists[-1]] if lists else []
    return [each for each in members if is_variable(each)] or optimizer_variables(optimizer) or []
