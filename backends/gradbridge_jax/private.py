"""All that this backend uses of JAX's private API."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any

import jax
from jax.extend import core

from gradbridge.plugin import intercept

_DISPATCH = ("_run_python_pjit", "_pjit_call_impl_python", "_need_to_rebuild_with_fdo", "_infer_params")
_CACHES = ("_cpp_pjit_cache_fun_only", "_cpp_pjit_cache_explicit_attributes")
_GRAD_FRAME = "value_and_grad_f"
_MAX_HOOK_FRAMES = 8
_PACKAGE = os.path.join(os.path.dirname(__file__), "")


def frames(traceback: Any) -> Iterator[tuple[CodeType, int]]:
    """The code and instruction offset of each frame of an equation's traceback, innermost first."""
    return zip(*traceback.raw_frames(), strict=True) if traceback else iter(())


def line_of(traceback: Any, code: CodeType, offset: int) -> int:
    return int(traceback.code_addr2line(code, offset))


def is_transformed() -> bool:
    """Whether this code runs under jit, vmap, grad or another transformation."""
    return type(core.find_top_trace(())).__name__ != "EvalTrace"


def is_staging() -> bool:
    """Whether operations are being collected for compilation instead of being run."""
    return bool(core.unsafe_am_i_under_a_jit_DO_NOT_USE())


def bind_params(eqn: Any) -> Any:
    """The keyword arguments with which an equation's primitive can be bound once more."""
    if "subfuns" not in eqn.params:
        return eqn.primitive.get_bind_params(eqn.params)
    for function in eqn.params["subfuns"]:
        for store in function.stores:  # Each holds the output structure of the last call, and only one.
            if store:
                store.reset()
    return eqn.params


def scan_layout(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after those are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carries, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carries)


def custom_function(eqn: Any) -> Any:
    """The name and file of the function that a custom_jvp or custom_vjp equation calls."""
    params = eqn.params
    return (params["subfuns"][0] if "subfuns" in params else params["call_jaxpr"].jaxpr).debug_info


def unbatched(tracer: Any) -> Any:
    """The whole batch behind a value inside `vmap`, and its batch axes, outermost first."""
    axes = []
    while hasattr(type(tracer), "batch_dim"):
        axes.append(tracer.batch_dim)
        tracer = tracer.val
    return tracer, [axis for axis in reversed(axes) if axis is not None]


def intercept_grad(around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Route the `vjp` that every `grad` and `value_and_grad` calls, however and whenever it was imported."""
    return intercept(sys.modules["jax._src.api"], "vjp", around, all_threads=True)


def grad_request() -> tuple[Any, Any, tuple[Any, ...]] | None:
    """In `intercept_grad`, the function, argnums and arguments of the call. None if it is no `grad`."""
    frame = _nearby_frame(_GRAD_FRAME)
    if frame is None:
        return None
    names = frame.f_locals
    return names["fun"], names["argnums"], names["args"]


def has_only_unhooked_grads(tracebacks: Iterable[Any]) -> bool:
    """Whether some of a jaxpr's equations were traced by `grad`, and none of those through our hook."""
    found = False
    for traceback in tracebacks:
        codes = [code for code, _ in frames(traceback)]
        depth = next((index for index, code in enumerate(codes) if code.co_name == _GRAD_FRAME), None)
        if depth is not None and any(code.co_filename.startswith(_PACKAGE) for code in codes[:depth]):
            return False
        found |= depth is not None
    return found


def conversion_in_progress() -> str | None:
    """In `to_concrete_value`, the Python conversion that asks. None if JAX only peeks for itself."""
    frame = _nearby_frame("_item", "__int__", "__bool__", "__index__")
    return frame.f_code.co_name.strip("_") if frame else None


def _nearby_frame(*names: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MAX_HOOK_FRAMES):
        if frame is None or frame.f_code.co_name in names:
            return frame
        frame = frame.f_back
    return None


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


class _UnfinishedProfile:
    def is_enabled(self) -> bool:
        return True

    def is_fdo_consumed(self) -> bool:
        return False


def uncached(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """The result of `execute`, marked like that of a profiled run, so that the next call is slow too."""
    outputs, executable, _, constants = result
    return outputs, executable, _UnfinishedProfile(), constants


class _SharedHook:
    """Stands in for JAX's one slot for a hook, which JAX rewrites whenever jax_debug_nans changes."""

    def __init__(self, slot: Any, hook: Callable[..., None]) -> None:
        self.slot, self.hook = slot, hook
        self.is_active = True

    def _joined(self, other: Any) -> Any:
        def both(*call: Any) -> None:
            if other is not None:
                other(*call)
            if self.is_active:
                self.hook(*call)

        both.__wrapped__ = other  # type: ignore[attr-defined]
        return both if other is None or callable(other) else other  # The third value is "unset".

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
def after_fast_calls(hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook(jitted, args, kwargs, output)` after each hit in the C++ cache, as jax_debug_nans does."""
    api: Any = sys.modules["jax._src.api"]
    slot = api._post_hook_state
    shared = _SharedHook(slot, hook)
    try:
        shared.set_global(slot.get_global())
        shared.set_local(slot.get_local())
        api._post_hook_state = shared
        yield
    finally:
        shared.is_active, api._post_hook_state = False, slot
        slot.set_global(shared.get_global())
        slot.set_local(shared.get_local())


@contextmanager
def without_nan_checks() -> Iterator[None]:
    """Switch off jax_debug_nans and jax_debug_infs, which would raise at what we are looking for."""
    if not (jax.config.jax_debug_nans or jax.config.jax_debug_infs):
        yield
        return
    # JAX's own context managers leave this thread's hook switched off behind them.
    slot = getattr(sys.modules["jax._src.api"], "_post_hook_state", None)
    hook = slot and slot.get_local()
    try:
        with jax.debug_nans(False), jax.debug_infs(False):
            yield
    finally:
        if slot:
            slot.set_local(hook)


def function_behind(jitted: Any) -> Any:
    return getattr(jitted, "_fun", None)


def take_slow_path(jitted: Any) -> None:
    """Empty a jitted function's C++ cache. It is neither traced nor compiled again for that."""
    jitted._clear_cache()


def take_slow_path_everywhere() -> None:
    for name in _CACHES:
        getattr(sys.modules["jax._src.pjit"], name).clear()


def flat_call(jitted: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """The jaxpr that an earlier call ran, and its inputs."""
    call, inputs = sys.modules["jax._src.pjit"]._infer_params(jitted._fun, jitted._jit_info, args, kwargs)
    return call.params["jaxpr"], inputs


def varying_axes(aval: Any) -> frozenset[str]:
    """The mesh axes along which a value inside a shard_map differs between devices."""
    return frozenset(getattr(getattr(aval, "mat", None), "varying", ()))
