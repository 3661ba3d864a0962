"""Observing a script's own gradient calls, while its compiled programs stay exactly as they are.

`calls` records each differentiated function as JAX traces it, and leaves a tap on the result. In eager
code the tap hands the values over at once. Under jit it is a marker that compiles to nothing: `dispatch`
sees the compiled step being called, and has `shadow` compute the tap's values on the side.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradbridge.plugin import Monitor
from gradbridge_jax import private
from gradbridge_jax.watching.calls import GradientCalls
from gradbridge_jax.watching.dispatch import CompiledSteps
from gradbridge_jax.watching.observer import Observer

_NO_DISPATCH = (
    "This version of JAX does not show the calls of jitted steps, so only their structure was read."
)


@contextmanager
def watch(monitor: Monitor) -> Iterator[None]:
    observer = Observer(monitor)
    with ExitStack() as hooks:
        hooks.enter_context(private.intercept_grad(GradientCalls(observer).around))
        if private.can_see_dispatch():
            hooks.enter_context(CompiledSteps(observer).hooked())
        else:
            observer.caveats.append(_NO_DISPATCH)
        yield
