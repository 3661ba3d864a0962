"""The hooks of a watched script, and what they share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from gradbridge.plugin import Graph, Monitor, Observation, intercept
from gradbridge_keras import optimizer_variables
from gradbridge_tensorflow import internals, sites, variables
from gradbridge_tensorflow.backward import Backward
from gradbridge_tensorflow.tapes import Call, Tapes
from gradbridge_tensorflow.trace import Trace
from gradbridge_tensorflow.watching import compiled, graphs
from gradbridge_tensorflow.watching.eager import EagerSteps
from gradbridge_tensorflow.watching.names import Names
from gradbridge_tensorflow.watching.observations import Request

Original = Callable[..., Any]


class _Depth(threading.local):
    working = False
    differentiating = False


class Observer:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.names = monitor, Names()
        self.eager = EagerSteps(self)
        self.compiled = compiled.CompiledSteps(self)
        self.tapes = Tapes(self.eager.position, self.eager.opening)
        self._thread = _Depth()
        self._is_scaled = self._has_optimizer = self._is_tracing = False
        self._optimizers: set[int] = set()
        self._by_hand: set[str] = set()
        self._lacking: Observation | None = None
        """The parameters to which the latest gradient call gave None, should an optimizer raise over them."""

    @contextmanager
    def hooked(self) -> Iterator[None]:
        hooks: dict[str, Original] = {
            "tape gradients": self._tape_gradient,
            "symbolic gradients": self._symbolic_gradients,
            "graph calls": self.compiled.call,
            "session runs": graphs.SessionSteps(self).run,
        }
        with ExitStack() as stack:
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
    def working(self) -> Iterator[None]:
        """Our own use of TensorFlow, which neither the hooks nor the script's tapes should see."""
        was, self._thread.working = self._thread.working, True
        try:
            with self.monitor.guard(), self.eager.unrecorded(), internals.stop_recording():
                yield
        finally:
            self._thread.working = was

    def observe(self, request: Request, graph: Graph | None, observations: Sequence[Observation]) -> None:
        self._lacking = None
        for observation in observations:
            self.monitor.observe(observation, scaled=self._is_scaled)
        if lacking := request.lacking:
            parameters = [parameter for parameter in request.parameters() if parameter.name in lacking]
            self._lacking = Observation(parameters, graph, gradients={})
        for observation in request.unrequested(graph) if graph is not None else ():
            self.monitor.observe(observation, requested=False)

    def hold(self, names: Collection[str], *, by_hand: bool = False) -> None:
        """Updates by hand count only beside an optimizer, since those without a gradient are never seen."""
        self._has_optimizer |= not by_hand
        self._by_hand.update(names)
        if self._has_optimizer:
            self.monitor.optimizer(self._by_hand, stepped=False)
            self._by_hand = set()

    def settle(self, trace: Trace) -> None:
        if recorder := self.eager.recorder:
            recorder.settle(trace)

    def step(self) -> None:
        self.monitor.step()
        if self.monitor.tracing != self._is_tracing:
            self._follow_tracing()

    def apply(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Around a Keras optimizer's update."""
        if not self.monitor.checking and tf.executing_eagerly() and id(optimizer) in self._optimizers:
            return self._explained(original, optimizer, *args, **kwargs)
        if args and isinstance(args[0], Iterator):
            args = (list(args[0]), *args[1:])
        with self.monitor.guard():
            self._optimizers.add(id(optimizer))
            self.hold(self.names.of(_variables_given(optimizer, [*args, *kwargs.values()])))
        with self.eager.unrecorded() if not internals.is_recording() else ExitStack():
            return self._explained(original, optimizer, *args, **kwargs)

    def scale(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._is_scaled = True
        return original(*args, **kwargs)

    def fit(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        """With every weight frozen, `fit` makes no gradient call at all."""
        with self.monitor.guard():
            if model.built and model.weights and not model.trainable_weights:
                named = zip(self.names.of(model.weights), model.weights, strict=True)
                self.monitor.observe(
                    Observation([variables.describe(n, v, True) for n, v in named], gradients={})
                )
        return original(model, *args, **kwargs)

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
        return self._thread.working or self.monitor.paused or sites.called_by_tensorflow()

    def _tape_gradient(
        self, original: Original, tape: Any, target: Any, sources: Any, *rest: Any, **more: Any
    ) -> Any:
        def compute() -> Any:
            return original(tape, target, sources, *rest, **more)

        if self._is_ignored():
            return compute()
        if tf.executing_eagerly():
            return self.eager.gradient(compute, tape, target, sources)
        return self._in_graph(compute, tape, target, sources, not rest and not more)

    def _symbolic_gradients(self, original: Original, ys: Any, xs: Any, *rest: Any, **more: Any) -> Any:
        # TensorFlow passes src_graph when it differentiates the body of a function or a loop.
        is_inner = self._thread.differentiating or more.get("src_graph") is not None
        if is_inner or tf.executing_eagerly() or self._is_ignored():
            return original(ys, xs, *rest, **more)
        options = dict(zip(internals.GRADIENT_OPTIONS, rest, strict=False)) | more
        is_plain = options.get("grad_ys") is None and not options.get("stop_gradients")
        return self._in_graph(lambda: original(ys, xs, *rest, **more), None, ys, xs, is_plain)

    def _in_graph(
        self, compute: Callable[[], Any], tape: Any, target: Any, sources: Any, is_plain: bool
    ) -> Any:
        call = None
        with self.monitor.guard():
            call = self.tapes.begin_call(tape, target, sources)
        if call is None:
            return compute()
        call.is_plain, backward = is_plain, Backward(Trace(), tolerant=False, observing=False)
        if recorder := self.eager.recorder:
            backward.aliases = recorder.backward.aliases
        was, self._thread.differentiating = self._thread.differentiating, True
        try:
            with backward.observed():
                results = compute()
        except Exception as error:
            with self.monitor.guard():
                self._failed(call, backward, error)
            raise
        finally:
            self._thread.differentiating = was
        with self.monitor.guard():
            request = self._request(call, tf.nest.flatten(results))
            # With a None the script may well raise before the graph ever runs.
            if request.lacking:
                graph = self._graph_so_far(request)
                self.observe(request, graph, request.structural(graph))
        return results

    def _request(self, call: Call, results: list[Any]) -> Request:
        call.results = results
        call.sources = [graphs.variable_of(source) for source in call.sources]
        request = call.note = Request.of(call, self.names)
        if request.sources:
            self.tapes.keep(call)
        return request

    def _graph_so_far(self, request: Request, trace: Trace | None = None) -> Graph:
        graph = tf.compat.v1.get_default_graph()
        if not graph.building_function:
            return graphs.trace_of(request, trace).graph
        return compiled.views_in(graph, self, trace)[id(request)]

    def _failed(self, call: Call, backward: Backward, error: Exception) -> None:
        if backward.has_raised(error):
            request = self._request(call, [None] * len(call.sources))
            graph = self._graph_so_far(request, backward.trace)
            self.monitor.raised(backward.account(error, request.parameters(), graph), error)


def _variables_given(optimizer: Any, arguments: Sequence[Any]) -> list[Any]:
    """Keras 3 takes gradients and variables, or gradients alone. The others take pairs."""
    lists = [argument for argument in arguments if isinstance(argument, (list, tuple))]
    members = [each[1] if isinstance(each, (list, tuple)) else each for each in lists[-1]] if lists else []
    return [each for each in members if variables.is_variable(each)] or optimizer_variables(optimizer) or []
