"""The hook on `jax.grad` and `jax.value_and_grad`, on which Flax, Equinox and Keras build their own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from gradbridge.plugin import TOTAL, intercept, unique_names
from gradbridge_jax import private, recognition
from gradbridge_jax.models import describe
from gradbridge_jax.program import Program
from gradbridge_jax.recording import Recorder
from gradbridge_jax.rules import CONVERSION_ERRORS
from gradbridge_jax.trees import is_inexact
from gradbridge_jax.watching.arguments import Arguments, keras_paths
from gradbridge_jax.watching.observer import Observer
from gradbridge_jax.watching.taps import Reading, Site, tap


class _Nesting(threading.local):
    depth = 0


class GradientCalls:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._monitor = observer, observer.monitor
        self._nesting = _Nesting()
        self._found_names: dict[object, list[str]] = {}

    def around(self, vjp: Callable[..., Any], function: Any, *primals: Any, **options: Any) -> Any:
        monitor, call = self._monitor, None
        # A gradient inside a differentiated function, as in a penalty or a force, is part of that loss.
        if monitor.paused or self._nesting.depth:
            return vjp(function, *primals, **options)
        is_step = False
        with monitor.guard():
            arguments = Arguments(*request) if (request := private.grad_request()) else None
            is_step = arguments is not None and not arguments.are_inputs
            if arguments and is_step and (monitor.checking or private.is_staging()):
                call = _Call(self._observer, arguments, primals, self._found_names)
            elif arguments and arguments.is_bare:
                is_step &= not self._observer.takes_for_inputs(primals)
        self._nesting.depth += 1
        try:
            if call is not None:
                return call.run(vjp, function, options)
            result = vjp(function, *primals, **options)
        finally:
            self._nesting.depth -= 1
        if is_step:
            monitor.step()
        return result


class _Call:
    """One gradient call that is looked at."""

    def __init__(
        self, observer: Observer, arguments: Arguments, primals: Any, found_names: dict[object, list[str]]
    ) -> None:
        self._observer, self._monitor, self._primals = observer, observer.monitor, primals
        self._is_staged = private.is_staging()
        leaves = jax.tree.leaves(primals)
        self._floats = [index for index, leaf in enumerate(leaves) if is_inexact(jax.typeof(leaf))]
        self._leaves = self._float_leaves(primals)
        names = arguments.names()
        self._names = [names[index] for index in self._floats]
        self._arguments, self._found_names = arguments, found_names
        self._recorder: Recorder | None = None
        self._program: Program | None = None
        self._refused: Any = None

    def run(self, vjp: Callable[..., Any], function: Any, options: dict[str, Any]) -> Any:
        def recorded(*tracers: Any) -> Any:
            return self._record(function, tracers, options.get("has_aux", False))

        is_recorded = self._is_staged or self._monitor.tracing
        loss, pull_back, *aux = vjp(recorded if is_recorded else function, *self._primals, **options)
        site = None
        with self._monitor.guard():
            site = self._site()
            if self._is_staged or not is_inexact(loss):  # Then its values may never be seen.
                self._observer.observe_structure(site)
        if site is None:
            return loss, pull_back, *aux
        return loss, lambda cotangent: self._pull_back(site, loss, pull_back, cotangent), *aux

    def _pull_back(self, site: Site, loss: Any, pull_back: Callable[[Any], Any], cotangent: Any) -> Any:
        try:
            gradients = pull_back(cotangent)
        except Exception as error:
            with self._monitor.guard():
                self._observer.explain_backward(site, error)
            raise
        with self._monitor.guard():
            found = self._recorder.values[len(self._leaves) :] if self._recorder else ()
            inputs = [*self._leaves, *found] if site.program and not any(map(_is_unfit, found)) else []
            tap(Reading(site, [loss, *self._float_leaves(gradients), *inputs]))
        return gradients

    def _record(self, function: Any, tracers: Sequence[Any], has_aux: bool) -> Any:
        recorder = self._recorder = Recorder()
        leaves = self._float_leaves(tracers)
        for leaf in leaves:
            recorder.add_input(leaf)
        try:
            with self._noting_conversions(recorder, leaves), keras_paths() as paths, recorder.active():
                # NNX objects may be changed only under the trace that made them.
                result = function(*jax.tree.map(lambda leaf: leaf, tracers))
        except Exception as error:
            with self._monitor.guard():
                self._adopt_names(paths, leaves)
                self._explain_forward(recorder, error)
            raise
        with self._monitor.guard():
            self._adopt_names(paths, leaves)
            loss = result[0] if has_aux and isinstance(result, (tuple, list)) and result else result
            if not self._is_staged:
                recorder.note_unread_arrays(jax.tree.leaves(result))
            if recognition.is_array(loss) or isinstance(loss, recognition.HOST_NUMBERS):
                self._program = recorder.program(self._names, {TOTAL: loss})
            recorder.values[: len(leaves)] = self._leaves
        return result

    def _explain_forward(self, recorder: Recorder, error: Exception) -> None:
        refused = None
        if isinstance(error, CONVERSION_ERRORS) and self._refused is not None:
            refused = recorder.variable_of(private.unbatched(self._refused)[0])
        else:
            recorder.note_failed_operation(error)
        self._program = recorder.program(self._names, {})
        self._observer.explain_forward(self._site(), error, refused)

    @contextmanager
    def _noting_conversions(self, recorder: Recorder, leaves: Sequence[Any]) -> Iterator[None]:
        def refuse(original: Callable[..., None], error: Any, tracer: Any, *rest: Any, **named: Any) -> None:
            self._refused = tracer
            original(error, tracer, *rest, **named)

        def reveal(original: Callable[[Any], Any], tracer: Any) -> Any:
            if recorder.variable_of(tracer) is not None and (op := private.conversion_in_progress()):
                recorder.note_escape(tracer, op)
            return original(tracer)

        with ExitStack() as hooks:
            with self._monitor.guard():
                for kind in CONVERSION_ERRORS:
                    hooks.enter_context(intercept(kind, "__init__", refuse))
                if leaves and not self._is_staged:
                    hooks.enter_context(intercept(type(leaves[0]), "to_concrete_value", reveal))
            yield

    def _adopt_names(self, paths: dict[int, str], leaves: Sequence[Any]) -> None:
        """Steps that are not recorded cannot find Keras' names, so they are kept for them."""
        if paths:
            names = [paths.get(id(leaf), name) for leaf, name in zip(leaves, self._names, strict=True)]
            self._found_names[self._signature()] = names

    def _signature(self) -> object:
        function = self._arguments.function
        shapes = tuple(jax.typeof(leaf).shape for leaf in self._leaves)
        return getattr(function, "__code__", None), tuple(self._names), shapes

    def _site(self) -> Site:
        names = unique_names(self._found_names.get(self._signature(), self._names))
        arguments = self._arguments
        flags = arguments.state_flags()
        parameters = list(map(describe, names, self._leaves, (flags[index] for index in self._floats)))
        return Site(parameters, arguments.label, arguments.is_bare, self._observer.deliver, self._program)

    def _float_leaves(self, tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tree)
        return [leaves[index] for index in self._floats]


def _is_unfit(value: Any) -> bool:
    """Such as a mutable array, which has changed by now."""
    return not recognition.is_array(value) and not isinstance(value, recognition.HOST_NUMBERS)
