"""Keeping our own computations clear of the checks that a script has switched on for its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradbridge.plugin import Pause
from gradbridge_jax import internals

_HARMLESS = {
    "jax_no_tracing": False,
    "jax_no_execution": False,
    "jax_debug_nans": False,
    "jax_debug_infs": False,
    "jax_debug_key_reuse": False,
    "jax_check_tracer_leaks": False,
    "jax_log_compiles": False,
    "jax_explain_cache_misses": False,
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_transfer_guard_host_to_device": "allow",
    "jax_transfer_guard_device_to_device": "allow",
    "jax_transfer_guard_device_to_host": "allow",
}


own_work = Pause()


@contextmanager
def unguarded() -> Iterator[None]:
    """In this thread, until exit. No setting that is changed here affects a result."""
    with own_work, ExitStack() as stack:
        for setting, value in internals.settings_unlike(_HARMLESS):
            stack.enter_context(internals.overridden(setting, value))
        yield
