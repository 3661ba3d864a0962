"""Observing a script's own gradient calls. Keras may be hooked first, so this imports no TensorFlow."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from gradbridge.plugin import Locator, Monitor, intercept
from gradbridge_keras.places import placed_definitions
from gradbridge_tensorflow.recognition import HIDDEN_PACKAGES

if TYPE_CHECKING:
    from gradbridge_tensorflow.watching.observer import Observer

Hooks = list[tuple[type, str, str]]
"""A class, its method, and the method of `Observer` that goes around it."""

_observers: dict[Monitor, Observer] = {}


def watch(module: str, monitor: Monitor) -> AbstractContextManager[object]:
    if module == "tensorflow":
        return _tensorflow(monitor)
    keras: Any = sys.modules[module]
    if keras.backend.backend() != "tensorflow":
        return nullcontext()
    is_modern = hasattr(keras, "Layer")
    return _keras(monitor, _keras_hooks(keras) if is_modern else _keras_2_hooks(keras), is_modern)


def _model_hooks(keras: Any) -> Hooks:
    return [
        (keras.Model, "fit", "fit"),
        (keras.Model, "train_on_batch", "fit"),
        (keras.Model, "__call__", "model_call"),
    ]


def _keras_hooks(keras: Any) -> Hooks:
    scaler = keras.optimizers.LossScaleOptimizer
    return [
        *_model_hooks(keras),
        (keras.optimizers.Optimizer, "apply", "apply"),
        (scaler, "apply", "apply"),
        (scaler, "scale_loss", "scale"),
    ]


def _keras_2_hooks(keras: Any) -> Hooks:
    scalers = keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    return [
        *_model_hooks(keras),
        (keras.optimizers.Optimizer, "apply_gradients", "apply"),
        (keras.optimizers.legacy.Optimizer, "apply_gradients", "apply"),
        *((scaler, "get_scaled_loss", "scale") for scaler in scalers),
    ]


@contextmanager
def _tensorflow(monitor: Monitor) -> Iterator[None]:
    from gradbridge_tensorflow.watching.observer import Observer

    observer = _observers[monitor] = Observer(monitor)
    try:
        with observer.hooked():
            yield
    finally:
        del _observers[monitor]


@contextmanager
def _keras(monitor: Monitor, hooks: Hooks, defines: bool) -> Iterator[None]:
    def forwarding(method: str) -> Callable[..., Any]:
        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            observer = _observers.get(monitor)
            if observer is None or monitor.paused:
                return original(*args, **kwargs)
            return getattr(observer, method)(original, *args, **kwargs)

        return around

    with ExitStack() as stack:
        if defines:
            stack.enter_context(placed_definitions("tensorflow", Locator(*HIDDEN_PACKAGES)))
        for owner, name, method in hooks:
            stack.enter_context(intercept(owner, name, forwarding(method), all_threads=True))
        yield
