"""The hooks of `watch`. `grad` shows the structure, and a call of a function that computes it is a step."""

from __future__ import annotations

import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FrameType, FunctionType, ModuleType
from typing import Any

from gradbridge.plugin import TOTAL, Monitor, Observation, intercept, leaves
from gradbridge_theano.classes import is_numeric, is_shared, library_of
from gradbridge_theano.library import Library
from gradbridge_theano.objective import Objective
from gradbridge_theano.places import calling_frame, package_of_frame
from gradbridge_theano.rules import Rules
from gradbridge_theano.structure import Structure
from gradbridge_theano.traversal import ordered
from gradbridge_theano.watch_names import Names
from gradbridge_theano.watch_steps import Signature, Step

# A tag survives cloning, so a function that computes a copy of a gradient is still counted.
_MARK = "gradbridge_gradient"


@contextmanager
def hooked(library: Library, monitor: Monitor) -> Iterator[None]:
    hooks = _Hooks(library, monitor)
    with ExitStack() as stack:
        stack.enter_context(library.keeping_traces(deep=False))
        stack.enter_context(intercept(library.Function, "__call__", hooks.call, all_threads=True))
        stack.enter_context(intercept(library.SharedVariable, "set_value", hooks.set_value, all_threads=True))
        stack.enter_context(_intercepted_everywhere(library.module.grad, hooks.grad))
        stack.enter_context(_intercepted_everywhere(library.module.function, hooks.function))
        yield


@contextmanager
def _intercepted_everywhere(function: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Hook a function in every module that has imported it by name. It stays one object, as pickle needs."""
    original = inspect.unwrap(function)
    home, name = sys.modules[original.__module__], original.__name__
    before = getattr(home, name)
    with intercept(home, name, around, all_threads=True):
        aliases = [(space, alias) for space, alias in _aliases(original) if space is not vars(home)]
        try:
            for space, alias in aliases:
                space[alias] = getattr(home, name)
            yield
        finally:
            for space, alias in aliases:
                if space.get(alias) is getattr(home, name):
                    space[alias] = before


def _aliases(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """The globals that hold a function, or the hook that an earlier watch has left in its place."""
    spaces = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    hook_code = getattr(sys.modules[function.__module__], function.__name__).__code__
    for space in spaces:
        for name, value in list(space.items()):
            is_hook = type(value) is FunctionType and value.__code__ is hook_code
            if value is function or (is_hook and inspect.unwrap(value) is function):
                yield space, name


class _Hooks:
    def __init__(self, library: Library, monitor: Monitor) -> None:
        self._library, self._monitor = library, monitor
        self._names = Names(library)
        self._process = os.getpid()
        self._gradients: weakref.WeakKeyDictionary[Any, list[Objective]] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[Any, Step | None] = weakref.WeakKeyDictionary()
        """By the maker of each function, since PyTensor's functions allow no weak references."""
        self._updated: weakref.WeakSet[Any] = weakref.WeakSet()
        self._assigned: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_optimizer = False

    def grad(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        frame = calling_frame()
        if self._monitor.paused or self._is_internal(frame):
            return original(*args, **options)
        try:
            result = original(*args, **options)
        except Exception as error:
            with self._monitor.guard():
                if objective := self._objective(_bound(original, args, options), frame, failed=True):
                    self._monitor.raised(self._structure(objective, failed=True), error)
            raise
        with self._monitor.guard():
            arguments = _bound(original, args, options)
            if objective := self._objective(arguments, frame, failed=False):
                self._monitor.observe(self._structure(objective, failed=False))
                self._remember(objective, _listed(arguments["wrt"]), _listed(result))
                self._report_held()
        return result

    def function(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # Updates may be a zip, which compiling would use up.
        arguments = {name: _reusable(value) for name, value in options.items()}
        passed = {n: iter(arguments[n]) if isinstance(v, Iterator) else v for n, v in options.items()}
        function = original(*args, **passed)
        if not self._monitor.paused:
            with self._monitor.guard():
                self._note_function(function, _bound(original, args, arguments))
        return function

    def call(self, original: Callable[..., Any], function: Any, *args: Any, **options: Any) -> Any:
        monitor = self._monitor
        # A sampler's forked workers are not this run's steps.
        if function.maker not in self._steps or os.getpid() != self._process:
            return original(function, *args, **options)
        step, before = self._steps[function.maker], None
        if step is not None and (step.is_new or step.zeros or monitor.checking) and not monitor.paused:
            with monitor.guard():
                before = step.snapshot()
        result = original(function, *args, **options)
        if step is not None and before is not None:
            with monitor.guard():
                step.review(monitor, before, args, options, result)
        monitor.step()
        return result

    def set_value(self, original: Callable[..., Any], variable: Any, *args: Any, **options: Any) -> Any:
        """A script may apply some gradients itself. Setting a value before training is no sign of that."""
        if self._monitor.steps and variable in self._names.known and variable not in self._assigned:
            with self._monitor.guard():
                self._assigned.add(variable)
                self._report_held()
        return original(variable, *args, **options)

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
        self, arguments: Mapping[str, Any], frame: FrameType | None, failed: bool
    ) -> Objective | None:
        cost, known = arguments.get("cost"), dict(arguments.get("known_grads") or {})
        wrt = _listed(arguments.get("wrt"))
        ends = [*([] if cost is None else [cost]), *(variable for variable in known if variable is not cost)]
        if not ends or not all(library_of(each) and is_numeric(each) for each in (*ends, *wrt)):
            return None  # The library's own error says what is wrong with these.
        # The gradient for a computed value, as in a gradient penalty, trains nothing by itself.
        wrt = wrt if failed else [variable for variable in wrt if variable.owner is None]
        terms = {TOTAL: ends[0]} if len(ends) == 1 else {f"output {n}": end for n, end in enumerate(ends)}
        held = dict.fromkeys(arguments.get("consider_constant") or (), self._library.locator.here())
        return Objective(terms, self._names.of(wrt, frame), known, held) if wrt else None

    def _structure(self, objective: Objective, failed: bool) -> Observation:
        structure = Structure(
            Rules(self._library, spare_user_code=not failed), objective, measured=not failed
        )
        return Observation(
            objective.parameters(self._library, {}), structure.graph, caveats=structure.caveats()
        )

    def _remember(self, objective: Objective, wrt: Sequence[Any], gradients: Sequence[Any]) -> None:
        """A function that computes any of these is measured for all, so one that it drops is noticed."""
        for variable, gradient in zip(wrt, gradients, strict=True):
            if gradient is not None and variable.owner is None:
                setattr(gradient.tag, _MARK, True)
                self._gradients.setdefault(gradient, []).append(objective)

    def _note_function(self, function: Any, arguments: Mapping[str, Any]) -> None:
        inputs, givens = arguments["inputs"], dict(arguments.get("givens") or {})
        updated = [each.variable for each in function.maker.inputs if each.update is not None]
        updated = list(filter(is_shared, updated))
        self._updated.update(updated)
        self._report_held()
        results = [
            *(getattr(output, "variable", output) for _, output in leaves(arguments.get("outputs"))),
            *dict(arguments.get("updates") or {}).values(),
            *(getattr(each, "update", None) for each in inputs if not library_of(each)),
        ]
        order = ordered(filter(library_of, results))
        computed = [*order.leaves, *(output for node in order.nodes for output in node.outputs)]
        if gradients := [variable for variable in computed if hasattr(variable.tag, _MARK)]:
            objectives = _merged([own for each in gradients for own in self._gradients.get(each, ())])
            givens = {key: self._symbolic(value) for key, value in givens.items()}
            signature = Signature(inputs, givens, updated)
            self._steps[function.maker] = (
                Step(Rules(self._library), objectives, signature) if objectives else None
            )

    def _symbolic(self, value: Any) -> Any:
        return value if library_of(value) else self._library.module.shared(value)

    def _report_held(self) -> None:
        """Updates are this library's optimizer. Until one writes a parameter, the script may have another."""
        known = dict(self._names.known)
        self._has_optimizer = self._has_optimizer or any(variable in known for variable in self._updated)
        if self._has_optimizer:
            held = (v for v in known if not is_shared(v) or v in self._updated or v in self._assigned)
            self._monitor.optimizer([known[variable] for variable in held], stepped=False)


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
