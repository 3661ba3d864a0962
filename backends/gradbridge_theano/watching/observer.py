"""Follows the script from `grad` through `function` to each call, and tells the monitor."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from gradbridge.plugin import TOTAL, Monitor, Observation, call_from
from gradbridge_theano.custom_rules import UsersRules
from gradbridge_theano.internals import Library
from gradbridge_theano.measuring import is_finite
from gradbridge_theano.parameters import Values, is_trainable
from gradbridge_theano.recognition import is_numeric, is_shared, is_sparse, library_of
from gradbridge_theano.stacks import calling_frame, package_of_frame
from gradbridge_theano.tracing.builder import Builder
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.rules import Rules
from gradbridge_theano.watching.compiled import Call, CompiledStep
from gradbridge_theano.watching.marks import Marks, gradient_names, gradients_in_bodies, is_cost, up_to_marks
from gradbridge_theano.watching.names import Names
from gradbridge_theano.watching.replay import Replay, own_work, quietly, weights_of
from gradbridge_theano.watching.signature import Signature, output_at
from gradbridge_theano.watching.updates import Optimizer, Training

Original = Callable[..., Any]
_STRUCTURE_ONLY = "Zeros and NaNs were not checked in Jacobians, Hessians and gradients for computed values."


class _Function(NamedTuple):
    signature: Signature
    optimizer: Optimizer
    step: CompiledStep | None
    is_derivative: bool
    """It computes a Jacobian or the like, and no gradient. Its calls are steps without values."""


class Observer:
    def __init__(self, library: Library, monitor: Monitor) -> None:
        self._library, self._monitor = library, monitor
        self._names, self._marks = Names(library), Marks()
        self._training = Training(library, monitor, self._names.known)
        self._functions: WeakKeyDictionary[Any, _Function] = WeakKeyDictionary()
        """By the maker of each, since PyTensor's functions allow no weak references."""
        self._bad_forward: tuple[Replay, Values] | None = None
        """The latest call, if its loss was not finite and it was no step."""
        self._first_weights: Observation | None = None
        self._lock = threading.RLock()

    def grad(self, original: Original, *args: Any, **options: Any) -> Any:
        frame = calling_frame()
        if not self._is_listening or self._is_internal(frame):
            return call_from(frame, original, args, options)
        self._monitor.pass_over()
        try:
            result = call_from(frame, original, args, options)
        except Exception as error:
            with self._aside("A call of grad that raised"):
                arguments = _bound(original, args, options)
                if objective := self._objective(arguments, _listed(arguments.get("wrt"))):
                    self._monitor.raised(self._structure(objective, failed=True), error)
            raise
        with self._aside("A call of grad"):
            self._note_gradients(_bound(original, args, options), _listed(result))
        return result

    def derivative(self, original: Original, *args: Any, **options: Any) -> Any:
        """A Jacobian or the like. The calls of `grad` that it is made of are the library's own."""
        frame = calling_frame()
        result = call_from(frame, original, args, options)
        if self._is_listening and not self._is_internal(frame):
            self._monitor.pass_over()
            with self._aside("A Jacobian or Hessian"):
                arguments = _bound(original, args, options)
                ends = next(arguments[name] for name in ("expression", "cost", "f") if name in arguments)
                objective = self._objective({**arguments, "cost": ends}, _listed(arguments["wrt"]))
                self._marks.add_derivatives(objective, _listed(result))
        return result

    def add(self, original: Original, variable: Any, other: Any) -> Any:
        """A graph does not know its readers, so only this shows an update that no function is given."""
        result = original(variable, other)
        if variable in self._names.known and library_of(result) and self._is_listening:
            with self._aside("An update"):
                self._training.built(variable, result)
        return result

    def function(self, original: Original, *args: Any, **options: Any) -> Any:
        # Updates may be a zip, which compiling would use up.
        given: dict[Any, Any] = {**dict(enumerate(args)), **options}
        kept = {key: list(value) if isinstance(value, Iterator) else value for key, value in given.items()}

        def arguments(*, fresh: bool) -> tuple[list[Any], dict[str, Any]]:
            values = {k: iter(v) if fresh and v is not given[k] else v for k, v in kept.items()}
            return [values[index] for index in range(len(args))], {name: values[name] for name in options}

        function = call_from(calling_frame(), original, *arguments(fresh=True))
        if self._is_listening:
            with self._aside("A compiled function"):
                bound = _bound(original, *arguments(fresh=False))
                self._note_function(function, Signature.of(self._library, function, bound))
        return function

    def copy(self, original: Original, function: Any, *args: Any, **options: Any) -> Any:
        twin = call_from(calling_frame(), original, (function, *args), options)
        if self._is_listening and (known := self._functions.get(function.maker)):
            with self._aside("A copy of a compiled function"):
                bound = _bound(original, (function, *args), options)
                signature = known.signature.swapped(bound.get("swap") or {})
                self._note_function(
                    twin, signature._replace(updates={}) if bound.get("delete_updates") else signature
                )
        return twin

    def call(self, original: Original, function: Any, *args: Any, **options: Any) -> Any:
        known = self._functions.get(function.maker)
        run = partial(original, function, *args, **options)
        if known is None or not self._is_listening:
            return run()
        arguments = partial(known.signature.arguments, function, args, options)
        if known.step is None:
            return self._plain_call(known, run, arguments)
        if known.step.is_sampled:
            return self._trial(known.step, run, arguments)
        return self._step(known.step, run, arguments)

    def set_value(self, original: Original, variable: Any, new_value: Any, *args: Any, **options: Any) -> Any:
        if self._is_listening:
            with self._lock, self._monitor.attempt("A call of set_value"):
                self._training.assigned(variable, new_value)
        return original(variable, new_value, *args, **options)

    def first_look(self, error: BaseException | None) -> Observation | None:
        """In a run that has had no step, the weights at which the loss was first evaluated."""
        return None if self._monitor.steps else self._first_weights

    def last_look(self, error: BaseException | None) -> Observation | None:
        with self._lock, quietly():
            self._training.close()
            now = self._weights()
            if self._bad_forward is None:
                return now if now.weights else None
            replay, known = self._bad_forward
            seen = replay.observe(known)[0]
            return replace(seen, graph=None, gradients=None, silence=None, weights=now.weights)

    def _weights(self) -> Observation:
        named = {name: v for v, name in self._names.known.items() if is_shared(v) and is_trainable(v)}
        return Observation(Objective({}, named).parameters(self._library, {}), weights=weights_of(named, {}))

    def _step(self, step: CompiledStep, run: Callable[[], Any], arguments: Callable[[], Values]) -> Any:
        call = None
        with self._lock, self._monitor.attempt("A step"):
            self._begin(step)
            call = Call(step, arguments(), self._training.changing)
        if call is None:
            return run()
        with self._monitor.compiled(call):
            call.results.append(result := run())
        return result

    def _trial(self, step: CompiledStep, run: Callable[[], Any], arguments: Callable[[], Values]) -> Any:
        """A sampler tries points outside the support on purpose, and rejects those that diverge.

        So a NaN counts only at its starting point, the first with a finite loss, until it finds a sound one.
        """
        monitor, result = self._monitor, run()
        if not step.has_been_finite or monitor.tracing or (monitor.checking and monitor.waiting):
            with self._aside("A step"):
                self._begin(step)
                pulse = step.pulse(result)
                step.has_been_finite |= pulse.finite
                is_inside = pulse.loss is None or is_finite(pulse.loss)
                known = {**arguments(), **step.replay.state_now()}
                if pulse.finite or (is_inside and not step.has_started):
                    step.has_started = True
                    monitor.pulse(pulse)
                    for observation in step.replay.observe(known):
                        monitor.observe(observation)
                elif not step.has_started:
                    self._bad_forward = step.replay, known
        monitor.step()
        return result

    def _begin(self, step: CompiledStep) -> None:
        self._bad_forward = None
        self._training.before_step(step.optimizer, step.is_new)
        step.is_new = False

    def _plain_call(self, known: _Function, run: Callable[[], Any], arguments: Callable[[], Values]) -> Any:
        with self._lock, self._monitor.attempt("A compiled function"):
            self._training.before_call(known.optimizer, arguments)
        result = run()
        with self._lock, self._monitor.attempt("A compiled function"):
            self._training.after_call(known.optimizer)
            for key, output in known.signature.outputs.items():
                if is_cost(output) and (variables := self._marks.costs.get(output)):
                    self._training.evaluated()
                    if not self._monitor.steps and self._first_weights is None:
                        self._first_weights = self._weights()
                    if is_finite(output_at(result, key)):
                        self._bad_forward = None
                    elif self._bad_forward is None:
                        replay = self._replay([Objective({TOTAL: output}, variables)], known.signature)
                        self._bad_forward = (
                            replay,
                            {**arguments(), **replay.state_now(self._training.changing)},
                        )
        if known.is_derivative:
            self._monitor.step()
        return result

    @property
    def _is_listening(self) -> bool:
        return not (own_work or self._monitor.paused)

    @contextmanager
    def _aside(self, subject: str) -> Iterator[None]:
        with self._lock, quietly(), self._monitor.attempt(subject):
            yield

    def _is_internal(self, frame: FrameType | None) -> bool:
        """Whether the library calls `grad`, or an op's rule does while the library differentiates it."""
        if frame is not None and package_of_frame(frame) == self._library.name:
            return True
        while frame is not None:
            if frame.f_globals.get("__name__") == f"{self._library.name}.gradient":
                return True
            frame = frame.f_back
        return False

    def _objective(self, arguments: Mapping[str, Any], wrt: Sequence[Any]) -> Objective | None:
        costs = [cost for cost in _listed(arguments.get("cost")) if cost is not None]
        known = dict(arguments.get("known_grads") or {})
        ends = list(dict.fromkeys([*costs, *known]))
        if not ends or not wrt or not all(library_of(each) and is_numeric(each) for each in (*ends, *wrt)):
            return None  # The library's own error says what is wrong with these.
        terms = {TOTAL: ends[0]} if len(ends) == 1 else {f"output {n}": end for n, end in enumerate(ends)}
        here = self._library.locator.here()
        held = dict.fromkeys(arguments.get("consider_constant") or (), here)
        return Objective(terms, self._names.of(wrt), known, held, here)

    def _structure(self, objective: Objective, *, failed: bool = False) -> Observation:
        builder = Builder(Rules(self._library, spare_user_code=not failed), objective, measured=not failed)
        parameters = objective.parameters(self._library, {})
        return Observation(parameters, builder.graph, caveats=builder.caveats(), location=objective.location)

    def _replay(self, objectives: Sequence[Objective], signature: Signature) -> Replay:
        return Replay(self._library, objectives, signature, self._monitor.verifier)

    def _note_gradients(self, arguments: Mapping[str, Any], results: Sequence[Any]) -> None:
        wrt = _listed(arguments["wrt"])
        # The gradient for a computed value, as in a gradient penalty, trains nothing by itself.
        roots = {
            variable: each for variable, each in zip(wrt, results, strict=True) if variable.owner is None
        }
        objective = self._objective(arguments, list(roots) or wrt)
        self._marks.add_derivatives(None if roots else objective, results)
        if roots and objective:
            self._marks.add_gradients(objective, {n: roots[v] for n, v in objective.variables.items()})
            self._training.asked(objective.variables)
            self._monitor.observe(seen := self._structure(objective))
            if sparse := [p for p in seen.parameters if is_sparse(roots[objective.variables[p.name]])]:
                self._monitor.irregular(sparse, "sparse", seen.graph)
            UsersRules(self._monitor.verifier, self._library, objective).offer(None)

    def _note_function(self, function: Any, signature: Signature) -> None:
        marks = self._marks
        variables = up_to_marks([*signature.outputs.values(), *signature.updates.values()])
        gradients = [each for each in variables if gradient_names(each) is not None]
        inner = list(gradients_in_bodies(variables))
        optimizer = self._training.compiled(signature, [*variables, *inner])
        step = None
        if any(map(gradient_names, (*gradients, *inner))):
            # PyMC, for one, compiles a copy of the gradient in which other values stand for the variables.
            substitutions = marks.substitutions([*gradients, *filter(is_cost, variables)])
            replayed = signature._replace(givens=[*signature.givens, substitutions])
            step = CompiledStep(signature, self._replay(marks.objectives(gradients), replayed), optimizer)
        else:
            for objective in marks.derivatives([*gradients, *inner]):
                self._monitor.observe(self._structure(objective), requested=False)
                self._monitor.inputs(objective.variables)
                self._monitor.caveat(_STRUCTURE_ONLY)
        self._functions[function.maker] = _Function(signature, optimizer, step, bool(gradients or inner))


def _bound(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    while not isinstance(function, FunctionType):  # Another watcher's hook lies in between.
        function = function.args[0]  # type: ignore[attr-defined]
    return dict(zip(inspect.signature(function).parameters, args, strict=False), **options)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]
