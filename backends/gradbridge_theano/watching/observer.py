"""Follows the script from `grad` through `function` to each call, and tells the monitor."""

from __future__ import annotations

import inspect
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import FrameType, FunctionType
from typing import Any

from gradbridge.plugin import (
    TOTAL,
    Monitor,
    Observation,
    call_from,
    describe_error,
    leaves,
    log_fallback,
)
from gradbridge_theano.internals import Library, body_of
from gradbridge_theano.recognition import is_numeric, is_shared, library_of
from gradbridge_theano.stacks import calling_frame, package_of_frame
from gradbridge_theano.tracing.builder import Builder
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.rules import Rules
from gradbridge_theano.tracing.traversal import ordered
from gradbridge_theano.watching.compiled import CompiledStep, Signature
from gradbridge_theano.watching.names import Names
from gradbridge_theano.watching.updates import Training

# A tag survives cloning, so a function that computes a copy of a gradient is still counted. It holds the
# names of the parameters whose gradient the variable is.
_MARK = "gradbridge_gradient"
_STRUCTURE_ONLY = "Zeros and NaNs were not checked in Jacobians, Hessians and gradients for computed values."


class Observer:
    def __init__(self, library: Library, monitor: Monitor) -> None:
        self._library, self._monitor = library, monitor
        self._names = Names(library)
        self._process = os.getpid()
        self._gradients: weakref.WeakKeyDictionary[Any, list[Objective]] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[Any, CompiledStep | None] = weakref.WeakKeyDictionary()
        """By the maker of each function, since PyTensor's functions allow no weak references."""
        self._derivatives: weakref.WeakKeyDictionary[Any, list[Objective]] = weakref.WeakKeyDictionary()
        """Results that train nothing by themselves. They are judged only where a function has no others."""
        self._training = Training(monitor, self._names.known)
        self._lock = threading.RLock()

    def grad(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        frame = calling_frame()
        if self._monitor.paused or self._is_internal(frame):
            return call_from(frame, original, args, options)
        self._monitor.pass_over()
        try:
            result = call_from(frame, original, args, options)
        except Exception as error:
            with self._aside("A call of grad that raised"):
                arguments = _bound(original, args, options)
                if objective := self._objective(arguments, _listed(arguments.get("wrt")), frame):
                    self._monitor.raised(self._structure(objective, failed=True), error)
            raise
        with self._aside("A call of grad"):
            arguments = _bound(original, args, options)
            pairs = list(zip(_listed(arguments["wrt"]), _listed(result), strict=True))
            _mark(gradient for _, gradient in pairs)
            # The gradient for a computed value, as in a gradient penalty, trains nothing by itself.
            if roots := [pair for pair in pairs if pair[0].owner is None]:
                self._note_gradients(arguments, roots, frame)
            else:
                self._note_derivatives(arguments, _listed(result), frame)
        return result

    def derivative(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A Jacobian or the like. The calls of `grad` that it is made of are the library's own."""
        frame = calling_frame()
        result = call_from(frame, original, args, options)
        if not self._monitor.paused and not self._is_internal(frame):
            self._monitor.pass_over()
            with self._aside("A Jacobian or Hessian"):
                _mark(_listed(result))
                arguments = _bound(original, args, options)
                ends = next(arguments[name] for name in ("expression", "cost", "f") if name in arguments)
                self._note_derivatives({**arguments, "cost": ends}, _listed(result), frame)
        return result

    def function(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # Updates may be a zip, which compiling would use up.
        arguments = {name: _reusable(value) for name, value in options.items()}
        passed = {n: iter(arguments[n]) if isinstance(v, Iterator) else v for n, v in options.items()}
        function = call_from(calling_frame(), original, args, passed)
        if not self._monitor.paused:
            with self._aside("A compiled function"):
                self._note_function(function, _bound(original, args, arguments))
        return function

    def call(self, original: Callable[..., Any], function: Any, *args: Any, **options: Any) -> Any:
        monitor = self._monitor
        # A sampler's forked workers are not this run's steps.
        if function.maker not in self._steps or os.getpid() != self._process:
            return original(function, *args, **options)
        step, before = self._steps[function.maker], None
        if step is not None and (step.is_new or step.zeros or monitor.checking) and not monitor.paused:
            with self._aside("A step"):
                if step.is_new:
                    self._training.report()
                before = step.snapshot()
        result = original(function, *args, **options)
        if step is not None and before is not None:
            with self._aside("A step"):
                step.review(monitor, before, args, options, result)
        monitor.step()
        return result

    def set_value(self, original: Callable[..., Any], variable: Any, *args: Any, **options: Any) -> Any:
        """A script may apply some gradients itself. Setting a value before training is no sign of that."""
        if self._monitor.steps and os.getpid() == self._process:
            with self._lock, self._monitor.guard():
                self._training.assign(variable)
        return original(variable, *args, **options)

    def close(self) -> None:
        with self._lock, self._monitor.guard():
            self._training.close()

    @contextmanager
    def _aside(self, what: str) -> Iterator[None]:
        """Our own work on one call. It shows no warnings, and its failure costs only that call."""
        if os.getpid() != self._process:  # Another thread may have held the lock when the process forked.
            self._lock = threading.RLock()
        with self._lock, _without_warnings():
            try:
                yield
            except Exception as error:
                log_fallback(f"{what.lower()} is not examined")
                self._monitor.caveat(f"{what} could not be examined: {describe_error(error)}")

    def _is_internal(self, frame: FrameType | None) -> bool:
        """Whether the library calls `grad`, or an op's rule does while the library differentiates it."""
        if frame is not None and package_of_frame(frame) == self._library.name:
            return True
        while frame is not None:
            if frame.f_globals.get("__name__") == f"{self._library.name}.gradient":
                return True
            frame = frame.f_back
        return False

    def _objective(
        self, arguments: Mapping[str, Any], wrt: Sequence[Any], frame: FrameType | None
    ) -> Objective | None:
        costs = [cost for cost in _listed(arguments.get("cost")) if cost is not None]
        known = dict(arguments.get("known_grads") or {})
        ends = list(dict.fromkeys([*costs, *known]))
        if not ends or not wrt or not all(library_of(each) and is_numeric(each) for each in (*ends, *wrt)):
            return None  # The library's own error says what is wrong with these.
        terms = {TOTAL: ends[0]} if len(ends) == 1 else {f"output {n}": end for n, end in enumerate(ends)}
        held = dict.fromkeys(arguments.get("consider_constant") or (), self._library.locator.here())
        return Objective(terms, self._names.of(wrt, frame), known, held)

    def _structure(self, objective: Objective, failed: bool) -> Observation:
        structure = Builder(Rules(self._library, spare_user_code=not failed), objective, measured=not failed)
        return Observation(
            objective.parameters(self._library, {}), structure.graph, caveats=structure.caveats()
        )

    def _note_gradients(
        self, arguments: Mapping[str, Any], pairs: Sequence[tuple[Any, Any]], frame: FrameType | None
    ) -> None:
        """A function that computes any of these is measured for all, so one that it drops is noticed."""
        if objective := self._objective(arguments, [variable for variable, _ in pairs], frame):
            self._monitor.observe(self._structure(objective, failed=False))
            for variable, gradient in pairs:
                if gradient is not None:
                    _mark([gradient], self._names.known[variable])
                    self._gradients.setdefault(gradient, []).append(objective)

    def _note_derivatives(
        self, arguments: Mapping[str, Any], results: Sequence[Any], frame: FrameType | None
    ) -> None:
        if objective := self._objective(arguments, _listed(arguments["wrt"]), frame):
            for result in filter(library_of, results):
                self._derivatives.setdefault(result, []).append(objective)

    def _note_function(self, function: Any, arguments: Mapping[str, Any]) -> None:
        inputs, givens = arguments["inputs"], dict(arguments.get("givens") or {})
        updated = [each.variable for each in function.maker.inputs if each.update is not None]
        updated = list(filter(is_shared, updated))
        self._training.update(updated)
        results = [
            *(getattr(output, "variable", output) for _, output in leaves(arguments.get("outputs"))),
            *dict(arguments.get("updates") or {}).values(),
            *(getattr(each, "update", None) for each in inputs if not library_of(each)),
        ]
        gradients = [variable for variable in _computed(results) if hasattr(variable.tag, _MARK)]
        if not gradients:
            return
        self._steps[function.maker] = None
        objectives = _merged([own for each in gradients for own in self._gradients.get(each, ())])
        computed = {name for each in gradients for name in getattr(each.tag, _MARK)}
        for objective in objectives:
            self._training.differentiate(objective.variables, computed)
        if objectives:
            givens = {key: self._symbolic(value) for key, value in givens.items()}
            signature = Signature(inputs, givens, updated)
            self._steps[function.maker] = CompiledStep(Rules(self._library), objectives, signature)
        elif not computed:
            for objective in _merged([own for each in gradients for own in self._derivatives.get(each, ())]):
                self._monitor.observe(self._structure(objective, failed=False), requested=False)
                self._monitor.inputs(objective.variables)
                self._monitor.caveat(_STRUCTURE_ONLY)

    def _symbolic(self, value: Any) -> Any:
        return value if library_of(value) else self._library.module.shared(value)


class _InThread:
    """Stands in for the pattern of a warning filter."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def _without_warnings() -> Iterator[None]:
    """`catch_warnings` would silence other threads too, and make the script's own warnings show again."""
    filters: Any = warnings.filters
    entry = ("ignore", _InThread(), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(entry)


def _mark(gradients: Iterable[Any], *names: str) -> None:
    for gradient in filter(library_of, gradients):
        setattr(gradient.tag, _MARK, (*getattr(gradient.tag, _MARK, ()), *names))


def _computed(results: Iterable[Any]) -> Iterator[Any]:
    """The variables on the way to `results`, also those inside a scan."""
    orders = [ordered(filter(library_of, results))]
    for order in orders:
        yield from order.leaves
        for node in order.nodes:
            yield from node.outputs
            if body := body_of(node.op):
                orders.append(ordered(body.outputs, body.inputs))


def _bound(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    while not isinstance(function, FunctionType):  # Another watcher's hook lies in between.
        function = function.args[0]  # type: ignore[attr-defined]
    return dict(zip(inspect.signature(function).parameters, args, strict=False), **options)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _reusable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _merged(objectives: Sequence[Objective]) -> list[Objective]:
    """One for each cost, though scripts often call `grad` once for each parameter."""
    merged: dict[object, tuple[Objective, dict[str, Any]]] = {}
    for objective in {id(each): each for each in objectives}.values():
        key = (*objective.outputs, None, *objective.held)
        merged.setdefault(key, (objective, {}))[1].update(objective.variables)
    return [replace(objective, variables=variables) for objective, variables in merged.values()]
