"""Seeing the calls of jitted functions that hold a tap.

A step whose gradients are wanted is sent down JAX's Python path, where its inputs are at hand before they
are donated. Any other step runs on the C++ path, and is only counted afterwards.
"""

from __future__ import annotations

import math
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradbridge import GradbridgeWarning
from gradbridge.plugin import describe_error, log_fallback, swallowed
from gradbridge_jax import internals, recognition
from gradbridge_jax.guards import own_work
from gradbridge_jax.jaxprs.program import nested_equations
from gradbridge_jax.jaxprs.trees import is_inexact
from gradbridge_jax.measuring import in_device_memory, of_each
from gradbridge_jax.watching.observer import Observer
from gradbridge_jax.watching.replay import Shadow, taps_in

FULL_CHECK_INTERVAL = 100
"""Computing the gradients again costs most of a step. Between these, a check only looks for NaN and Inf in
the results of the step before."""
HISTORY_STEPS, HISTORY_BYTES = 32, 64 * 2**20
"""The inputs of this many steps are kept if they are this small in all, to find the step that made a NaN."""

_COMPILED_EARLIER = (
    "The jitted function {!r} was traced before the watch began, so its gradients are not seen. "
    "Call jax.clear_caches() before the watch."
)
_NOT_MEASURED = (
    "The gradients of a jitted step could not be computed a second time, so only its structure was read "
    "({}). With --eager its values are read too."
)


class _StepFunction(NamedTuple):
    alive: weakref.ref[Any]
    steps: int
    """How many gradient calls it makes."""
    is_small: bool


class _Running(threading.local):
    function: Any = None


# It outlives a watch, as the taps in JAX's caches do, so that the next watch compiles nothing again.
_shadows: weakref.WeakKeyDictionary[Any, Shadow | None] = weakref.WeakKeyDictionary()


class CompiledSteps:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._monitor = observer, observer.monitor
        self._running = _Running()
        self._lock = observer.lock
        self._hooks = ExitStack()
        self._step_functions: dict[int, _StepFunction] = {}
        self._jitted: weakref.WeakSet[Any] = weakref.WeakSet()
        self._join_thread: Callable[[], None] | None = None
        self._has_warned = self._is_suspect = False
        self._history: deque[Callable[[], tuple[Any, Sequence[Any]]]] = deque(maxlen=HISTORY_STEPS)
        self._inspected: weakref.WeakSet[Any] = weakref.WeakSet()
        self._checked_until = -1
        self._last_full: weakref.WeakKeyDictionary[Shadow, float] = weakref.WeakKeyDictionary()

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with self._hooks:
            self._hooks.enter_context(internals.intercept_dispatch(self._call, self._execute))
            self._hooks.callback(internals.evictions.withdraw)
            for jitted in internals.compiled_functions():  # Those compiled earlier show themselves once.
                internals.take_slow_path(jitted)
            try:
                yield
            finally:
                with self._lock, self._observer.attempt("The last steps"):
                    self._look_back()

    def _call(self, original: Callable[..., Any], plan: Any, inputs: Any, function: Any, *rest: Any) -> Any:
        self._running.function = function if internals.is_dispatched_directly(plan) else None
        try:
            return original(plan, inputs, function, *rest)
        finally:
            self._running.function = None

    def _execute(self, original: Callable[..., Any], *inputs: Any, jaxpr: Any, **options: Any) -> Any:
        monitor, function, steps, is_observed = self._monitor, self._running.function, 0, False
        if monitor.paused or own_work.depth:
            return original(*inputs, jaxpr=jaxpr, **options)
        with self._lock, self._observer.attempt("A jitted step"):
            if (shadow := _shadow_of(jaxpr)) is not None:
                steps = len(shadow.sites)
                self._last_full.setdefault(shadow, -math.inf)
                is_observed = self._check(shadow, inputs)
            elif function is not None:
                self._warn_if_compiled_earlier(jaxpr, options["name"])
        result = original(*inputs, jaxpr=jaxpr, **options)
        if not steps:
            return result
        with self._lock, monitor.guard():
            if function is not None and self._remember(function, steps, inputs).is_small and not is_observed:
                self._history.append(lambda: (jaxpr, inputs))
        is_next_wanted = self._end(steps, result[0])
        with monitor.guard():
            if function is None or is_next_wanted or self._observer.is_undecided:
                return internals.uncached(result, function)
        return result

    def _after_fast_call(self, jitted: Any, args: Any, kwargs: Any, output: Any) -> None:
        known = self._step_functions.get(id(internals.function_behind(jitted)))
        if known is not None:
            with self._lock:
                self._jitted.add(jitted)
            if known.is_small:
                self._history.append(partial(internals.flat_call, jitted, args, kwargs))
            self._end(known.steps, output)

    def _warn_if_compiled_earlier(self, jaxpr: Any, name: str) -> None:
        if self._has_warned or jaxpr in self._inspected:
            return
        self._inspected.add(jaxpr)
        sources = [eqn.source_info for eqn in nested_equations(jaxpr.eqns)]
        has_backward_pass = any("transpose(" in str(source.name_stack) for source in sources)
        if has_backward_pass and internals.has_only_unhooked_grads({source.traceback for source in sources}):
            self._has_warned = True
            self._monitor.caveat(_COMPILED_EARLIER.format(name))
            with suppress(GradbridgeWarning):  # A script that turns warnings into errors must go on.
                warnings.warn(_COMPILED_EARLIER.format(name), GradbridgeWarning, stacklevel=1)

    def _end(self, steps: int, results: Any) -> bool:
        """Count a call's steps, and say whether the next call has to take the Python path."""
        monitor = self._monitor
        if monitor.checking:
            self._checked_until = monitor.steps + steps
        for _ in range(steps):
            monitor.step()
        if not monitor.checking:
            return False
        with self._observer.attempt("The results of a jitted step"):
            self._is_suspect = not _are_finite(jax.tree.leaves(results))
        with self._lock:
            if not (self._is_suspect or self._is_wanted() or any(map(self._is_due, list(self._last_full)))):
                return False
            for jitted in list(self._jitted):
                internals.take_slow_path(jitted)
        return True

    def _is_wanted(self) -> bool:
        # Checks in a row mean that the monitor is deciding something.
        monitor = self._monitor
        return bool(monitor.tracing or monitor.waiting or monitor.steps == self._checked_until)

    def _is_due(self, shadow: Shadow) -> bool:
        return self._monitor.steps - self._last_full[shadow] >= FULL_CHECK_INTERVAL

    def _remember(self, function: Any, steps: int, inputs: Sequence[Any]) -> _StepFunction:
        key, size = id(function), sum(getattr(value, "nbytes", 0) for value in inputs)
        alive = weakref.ref(function, lambda _: self._step_functions.pop(key, None))
        is_small = size * HISTORY_STEPS <= HISTORY_BYTES and not any(map(_is_gone, inputs))
        self._step_functions[key] = _StepFunction(alive, steps, is_small)
        self._count_fast_calls()
        return self._step_functions[key]

    def _count_fast_calls(self) -> None:
        """The hook runs after every jitted call, so eager scripts are spared it."""
        if self._join_thread is None:
            self._join_thread = self._hooks.enter_context(internals.after_fast_calls(self._after_fast_call))
        self._join_thread()

    def _check(self, shadow: Shadow, inputs: Sequence[Any]) -> bool:
        """Look at a step that is about to run. True if its gradients were computed."""
        monitor, observer = self._monitor, self._observer
        is_new = any(map(observer.is_new, shadow.sites))
        if not (monitor.checking or is_new):
            return False
        is_spoiled = self._is_suspect and not _are_finite(inputs)
        if is_spoiled and not monitor.tracing:
            self._look_back()
        self._history.clear()
        if not (self._is_wanted() or self._is_due(shadow) or is_spoiled or is_new):
            return False
        self._last_full[shadow] = monitor.steps
        self._observe(shadow, inputs, is_new, is_spoiled)
        return True

    def _look_back(self) -> None:
        """By the time of a check a NaN has spread to every weight. The last clean step shows its birth."""
        calls = []
        for recall in list(self._history):
            with swallowed("recalling an earlier step"):
                calls.append(recall())
        self._history.clear()
        calls = [(jaxpr, inputs) for jaxpr, inputs in calls if not any(map(_is_gone, inputs))]
        first_spoiled = next(
            (i for i, (_, inputs) in enumerate(calls) if not _are_finite(inputs)), len(calls)
        )
        for jaxpr, inputs in calls[max(first_spoiled - 1, 0) : first_spoiled + 2]:
            if (shadow := _shadow_of(jaxpr)) is not None:
                self._observe(shadow, inputs, trace=True, is_spoiled=first_spoiled < len(calls))

    def _observe(self, shadow: Shadow, inputs: Sequence[Any], trace: bool, is_spoiled: bool) -> None:
        observer, summaries = self._observer, []
        try:
            if shadow.obstacle is None and any(site.parameters for site in shadow.sites):
                summaries = shadow.summaries(
                    inputs, lambda site: not is_spoiled and observer.was_finite(site)
                )
        except Exception as error:
            log_fallback("a jitted step is judged by its structure")
            shadow.obstacle = _NOT_MEASURED.format(describe_error(error))
        for index, site in enumerate(shadow.sites):
            if site.unexamined or shadow.obstacle:
                self._monitor.caveat(site.unexamined or shadow.obstacle or "")
                observer.observe_structure(site)
            elif summaries and summaries[index] is not None:
                sample, glimpses = (
                    partial(shadow.sample, inputs, index),
                    partial(shadow.glimpses, inputs, index),
                )
                observer.observe(site, summaries[index], sample, glimpses, trace)


def _shadow_of(jaxpr: Any) -> Shadow | None:
    if jaxpr not in _shadows:
        taps = taps_in(jaxpr.eqns)
        _shadows[jaxpr] = Shadow(jaxpr, taps) if taps else None
    return _shadows[jaxpr]


def _is_gone(value: Any) -> bool:
    return recognition.is_ref(value) or (recognition.is_array(value) and value.is_deleted())


def _are_finite(inputs: Sequence[Any]) -> bool:
    return all(of_each(_each_finite, [v for v in inputs if is_inexact(v) and not recognition.is_ref(v)]))


@jax.jit
def _each_finite(arrays: Sequence[Any]) -> Any:
    return jnp.stack([jnp.isfinite(in_device_memory(array)).all() for array in arrays])
