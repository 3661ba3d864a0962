"""Observing a script's own gradient calls. Keras may be hooked first, so this imports no TensorFlow."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from gradbridge.plugin import Monitor, intercept

if TYPE_CHECKING:
    from gradbridge_tensorflow.watching.observer import Observer

_observers: dict[Monitor, Observer] = {}


def watch(module: str, monitor: Monitor) -> AbstractContextManager[object]:
    if module == "tensorflow":
        return _tensorflow(monitor)
    keras: Any = sys.modules[module]
    if keras.backend.backend() != "tensorflow":
        return nullcontext()
    if hasattr(keras, "Layer"):
        scaler = keras.optimizers.LossScaleOptimizer
        optimizers = [(keras.optimizers.Optimizer, "apply"), (scaler, "apply")]
        return _keras(monitor, keras.Model, optimizers, [(scaler, "scale_loss")])
    kinds = (keras.optimizers.Optimizer, keras.optimizers.legacy.Optimizer)
    scalers = [
        (kind, "get_scaled_loss") for kind in keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    ]
    return _keras(monitor, keras.Model, [(kind, "apply_gradients") for kind in kinds], scalers)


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
def _keras(
    monitor: Monitor, model: type, optimizers: list[tuple[type, str]], scalers: list[tuple[type, str]]
) -> Iterator[None]:
    def forwarding(method: str) -> Callable[..., Any]:
        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            observer = _observers.get(monitor)
            if observer is None or monitor.paused:
                return original(*args, **kwargs)
            return getattr(observer, method)(original, *args, **kwargs)

        return around

    hooks = {"fit": [(model, "fit")], "apply": optimizers, "scale": scalers}
    with ExitStack() as stack:
        for method, targets in hooks.items():
            for owner, name in targets:
                stack.enter_context(intercept(owner, name, forwarding(method), all_threads=True))
        yield
