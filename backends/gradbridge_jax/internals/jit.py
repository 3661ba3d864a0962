"""The hooks on JAX's private dispatch of jitted functions, and the state that they keep."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax

from gradbridge.plugin import intercept
from gradbridge.toolkit.hooks import Guard, guarded
from gradbridge_jax.internals import OWN_MODULES, cell_inside, is_transformed

_DISPATCH = ("_run_python_pjit", "_pjit_call_impl_python", "_need_to_rebuild_with_fdo", "_infer_params")
_CACHES = ("_cpp_pjit_cache_fun_only", "_cpp_pjit_cache_explicit_attributes")
_WITH_BODIES = ("scan", "while", "cond")


def can_see_dispatch() -> bool:
    dispatch, api = sys.modules.get("jax._src.pjit"), sys.modules.get("jax._src.api")
    return all(hasattr(dispatch, name) for name in _DISPATCH + _CACHES) and hasattr(api, "_post_hook_state")


@contextmanager
def intercept_dispatch(call: Callable[..., Any], execute: Callable[..., Any]) -> Iterator[None]:
    """Route the Python path that a jitted function takes when its C++ cache misses.

    `call` surrounds all of it, and `execute` the run of the compiled jaxpr.
    """
    module = sys.modules["jax._src.pjit"]
    with (
        intercept(module, _DISPATCH[0], call, all_threads=True),
        intercept(module, _DISPATCH[1], execute, all_threads=True),
    ):
        yield


@contextmanager
def intercept_ahead_of_time(call: Callable[..., Any], guard: Guard) -> Iterator[None]:
    """Route what `lower().compile()` gives through `call(run, jaxpr, inputs, donates)`."""
    stages = jax.stages
    origins: weakref.WeakKeyDictionary[Any, tuple[Any, Sequence[Any], bool]] = weakref.WeakKeyDictionary()

    def lower(original: Callable[..., Any], traced: Any, /, *args: Any, **kwargs: Any) -> Any:
        lowered = original(traced, *args, **kwargs)
        if not traced.jaxpr.jaxpr.is_high:
            origins[lowered] = traced.jaxpr, traced._consts, bool(lowered.donate_argnums)
        return lowered

    def compile_(original: Callable[..., Any], lowered: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = original(lowered, *args, **kwargs)
        if lowered in origins:
            origins[compiled] = origins[lowered]
        return compiled

    def execute(original: Callable[..., Any], compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, compiled, *args, **kwargs)
        if compiled not in origins or is_transformed():
            return run()
        jaxpr, constants, donates = origins[compiled]
        return call(run, jaxpr, [*constants, *jax.tree.leaves((args, kwargs))], donates)

    with (
        intercept(stages.Traced, "lower", guarded(lower, guard), all_threads=True),
        intercept(stages.Lowered, "compile", guarded(compile_, guard), all_threads=True),
        intercept(stages.Compiled, "__call__", guarded(execute, guard), all_threads=True),
    ):
        yield


def is_dispatched_directly(plan: Any) -> bool:
    """In `call`, whether a later hit in the C++ cache will be one of the script's own jitted function."""
    return not (is_transformed() or jax.config.jax_debug_key_reuse or plan.params["jaxpr"].jaxpr.is_high)


class _UnfinishedProfile:
    def is_enabled(self) -> bool:
        return True

    def is_fdo_consumed(self) -> bool:
        return False


def uncached(result: tuple[Any, ...], function: Any) -> tuple[Any, ...]:
    """The result of `execute`, marked like that of a profiled run, so that the next call is slow too."""
    if function is not None:
        evictions.add(function)
    outputs, executable, _, constants = result
    return outputs, executable, _UnfinishedProfile(), constants


class _SharedHook:
    """Stands in for JAX's one slot for a hook, which JAX rewrites whenever jax_debug_nans changes."""

    def __init__(self, slot: Any, hook: Callable[..., None]) -> None:
        self.slot, self.hook = slot, hook
        self.is_active = True

    def _joined(self, other: Any) -> Any:
        def both(*call: Any) -> None:
            if self.is_active:
                self.hook(*call)
            if other is not None:  # It raises at a NaN, so it comes last.
                other(*call)

        both.__wrapped__ = other  # type: ignore[attr-defined]
        return both if other is None or callable(other) else other  # The third value is "unset".

    def join_thread(self) -> None:
        self.set_local(self.get_local())

    def get_global(self) -> Any:
        return _unjoined(self.slot.get_global())

    def get_local(self) -> Any:
        return _unjoined(self.slot.get_local())

    def set_global(self, other: Any) -> None:
        self.slot.set_global(self._joined(other))

    def set_local(self, other: Any) -> None:
        self.slot.set_local(self._joined(other))


def _unjoined(hook: Any) -> Any:
    return getattr(hook, "__wrapped__", hook)


@contextmanager
def after_fast_calls(hook: Callable[..., None]) -> Iterator[Callable[[], None]]:
    """Call `hook(jitted, args, kwargs, output)` after each hit in the C++ cache, as jax_debug_nans does.

    Another thread that has set a hook of its own has to call the result.
    """
    api: Any = sys.modules["jax._src.api"]
    slot = api._post_hook_state
    shared = _SharedHook(slot, hook)
    try:
        shared.set_global(slot.get_global())
        api._post_hook_state = shared
        shared.join_thread()
        yield shared.join_thread
    finally:
        shared.is_active, api._post_hook_state = False, slot
        slot.set_global(shared.get_global())
        slot.set_local(shared.get_local())


def function_behind(jitted: Any) -> Any:
    return getattr(jitted, "_fun", None)


class _Evictions:
    """Stands in for jax_no_tracing while functions are out of the C++ cache that a plain run has in it.

    JAX takes any miss in that cache for tracing. Real tracing has a second check, which still raises.
    """

    def __init__(self) -> None:
        self._config: Any = sys.modules["jax._src.config"]
        self._setting = jax.no_tracing
        self._functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, function: Any) -> None:
        self._functions[id(function)] = function
        self._config.no_tracing = self

    def withdraw(self) -> None:
        """Put the setting back. Each function that may still be uncached takes its excuse with it."""
        self._config.no_tracing = self._setting
        for jitted in _jitted_functions() if self._functions else ():
            if id(jitted._fun) in self._functions:
                cell = cell_inside(jitted._cache_miss)
                if not isinstance(cell.cell_contents, partial):
                    cell.cell_contents = partial(
                        _excused_miss, cell.cell_contents, jitted._fun, jitted._jit_info
                    )
        self._functions.clear()

    @property
    def value(self) -> bool:
        frame = sys._getframe(1)
        if self._setting.value and frame.f_code.co_name == "cache_miss":
            return id(frame.f_locals.get("fun")) not in self._functions
        return bool(self._setting.value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._setting, name)

    def __call__(self, *value: Any) -> Any:
        return self._setting(*value)


evictions = _Evictions()


def _excused_miss(miss: Callable[..., Any], function: Any, info: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not jax.no_tracing.value:
        return miss(*args, **kwargs)
    sys.modules["jax._src.pjit"]._infer_params(function, info, args, kwargs)  # It raises if it has to trace.
    with jax.no_tracing(False):
        return miss(*args, **kwargs)


def take_slow_path(jitted: Any) -> None:
    """Empty a jitted function's C++ cache. It is neither traced nor compiled again for that."""
    evictions.add(jitted._fun)
    jitted._clear_cache()


def compiled_functions() -> list[Any]:
    """The jitted functions that have been called, other than JAX's and ours."""
    if not any(getattr(sys.modules["jax._src.pjit"], name).size() for name in _CACHES):
        return []
    called = (jitted for jitted in _jitted_functions() if jitted._cache_size())
    return [each for each in called if not _module_of(each._fun).startswith(("jax._src.", *OWN_MODULES))]


def _jitted_functions() -> list[Any]:
    kind = type(jax.jit(len))
    return [each for each in gc.get_objects() if type(each) is kind and function_behind(each)]


def is_operation(function: Any) -> bool:
    """Whether the function behind a jit is one primitive, or one of jax.numpy. A loop may hold a step."""
    module = _module_of(function)
    is_primitive = module == "jax._src.dispatch" and function.__name__ not in _WITH_BODIES
    return is_primitive or module.startswith("jax._src.numpy.")


def _module_of(function: Any) -> str:
    return str(getattr(function.func if isinstance(function, partial) else function, "__module__", ""))


def flat_call(jitted: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """The jaxpr that an earlier call ran, and its inputs. It raises sooner than run the function again."""
    with jax.no_tracing(True):
        call, inputs = sys.modules["jax._src.pjit"]._infer_params(jitted._fun, jitted._jit_info, args, kwargs)
    return call.params["jaxpr"], inputs


def flat_inputs(jitted: Any, args: Any, kwargs: Any, count: int) -> list[Any]:
    """The inputs of a call whose jaxpr takes `count`. JAX's cache is needed only for constants among them."""
    pjit, info = sys.modules["jax._src.pjit"], jitted._jit_info
    static = info.static_argnums, info.static_argnames
    _, inputs = pjit.jax_jit.parse_arguments(
        args, tuple(kwargs.values()), tuple(kwargs), *static, pjit.tree_util.tracing_registry
    )
    return list(inputs) if len(inputs) == count else flat_call(jitted, args, kwargs)[1]
