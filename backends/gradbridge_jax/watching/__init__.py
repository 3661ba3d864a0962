"""Observing a script's own gradient calls, while its compiled programs stay exactly as they are.

`calls` records each differentiated function as JAX traces it, and leaves a tap on the result. In eager
code the tap hands the values over at once. Under jit it is a marker that compiles to nothing: `dispatch`
sees the compiled step being called, and has `shadow` compute the tap's values on the side.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import jax

from gradbridge.plugin import Monitor
from gradbridge_jax import private
from gradbridge_jax.watching.calls import GradientCalls
from gradbridge_jax.watching.declarations import Declarations
from gradbridge_jax.watching.dispatch import CompiledSteps
from gradbridge_jax.watching.observer import Observer

_NO_DISPATCH = (
    "This version of JAX does not show the calls of jitted steps, so only their structure was read. "
    "With --eager their values are read too."
)

_declarations: weakref.WeakKeyDictionary[Monitor, Declarations] = weakref.WeakKeyDictionary()


@contextmanager
def watch(module: str, monitor: Monitor) -> Iterator[None]:
    declarations = _declarations.setdefault(monitor, Declarations())
    if module != "jax":
        with declarations.hooked(module):
            yield
        return
    private.hide_from_messages()
    observer = Observer(monitor, declarations)
    with ExitStack() as hooks:
        hooks.callback(observer.finish)
        hooks.enter_context(GradientCalls(observer).hooked())
        if monitor.eager:
            hooks.callback(jax.config.update, "jax_disable_jit", jax.config.jax_disable_jit)
            jax.config.update("jax_disable_jit", True)
        if private.can_see_dispatch():
            hooks.enter_context(CompiledSteps(observer).hooked())
        elif not monitor.eager:
            monitor.caveat(_NO_DISPATCH)
        yield
