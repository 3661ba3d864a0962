"""Observing a script's own gradient calls. Keras may be hooked first, so this imports no TensorFlow."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import gradbridge_keras
from gradbridge.plugin import Locator, Monitor, intercept
from gradbridge.toolkit.hooks import as_from_caller, guarded
from gradbridge_tensorflow.recognition import HIDDEN_PACKAGES


class _Relay(gradbridge_keras.Listener):
    """Passes on what Keras does, once TensorFlow is hooked too."""

    def __init__(self, monitor: Monitor) -> None:
        self.listener = gradbridge_keras.Listener()
        self.model_call: Callable[..., Any] = lambda original, /, *args, **kwargs: original(*args, **kwargs)

    def updating(
        self, optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> AbstractContextManager[object]:
        return self.listener.updating(optimizer, gradients, variables)

    def scaled(self, optimizer: Any, loss: Any, scaled_loss: Any) -> None:
        self.listener.scaled(optimizer, loss, scaled_loss)

    def frozen(self, weights: Sequence[Any]) -> None:
        self.listener.frozen(weights)


@contextmanager
def watch(module: str, monitor: Monitor) -> Iterator[None]:
    relay = monitor.state(_Relay)
    if module == "tensorflow":
        from gradbridge_tensorflow.watching.hooks import Hooks

        hooks = relay.listener = Hooks(monitor)
        relay.model_call = hooks.model_call
        with hooks.installed():
            yield
    elif (keras := sys.modules[module]).backend.backend() != "tensorflow":
        yield
    else:
        model_call = as_from_caller(guarded(lambda *a, **k: relay.model_call(*a, **k), monitor.guard))
        with (
            gradbridge_keras.hooked(module, "tensorflow", monitor, Locator(*HIDDEN_PACKAGES), relay),
            intercept(keras.Model, "__call__", model_call, all_threads=True),
        ):
            yield
