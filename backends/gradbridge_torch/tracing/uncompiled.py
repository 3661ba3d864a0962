"""Running compiled models as plain Python during a diagnosis, so that each of their operations is seen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from gradbridge_torch.internals import dynamo, routing


@contextmanager
def run_eagerly(untraced: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """`untraced` takes the trace off, for operators such as `torch.cond` that cannot do without compiling."""
    with ExitStack() as stack:
        is_eager = False

        def force_eager() -> None:
            nonlocal is_eager
            if not is_eager:
                is_eager = True
                stack.enter_context(torch.compiler.set_stance("force_eager"))

        def compile_(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            force_eager()
            compiled = original(*args, **kwargs)
            if not (args and dynamo.is_operator_wrapper(args[0])):
                return compiled

            def run(*args: Any, **kwargs: Any) -> Any:
                with untraced(), torch.compiler.set_stance("default"):
                    return compiled(*args, **kwargs)

            return run

        # Setting the stance would import the compiler, which takes seconds.
        if dynamo.compiler_is_loaded():
            force_eager()
        stack.enter_context(routing.route(torch, "compile", compile_))
        yield
