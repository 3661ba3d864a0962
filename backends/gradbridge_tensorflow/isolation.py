"""Running the user's code without a lasting effect on variables, random state or cached traces."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from gradbridge_tensorflow import internals
from gradbridge_tensorflow.owner import Owner

Original = Callable[..., Any]

# A kernel keeps the state of its generator, and is cached by its seeds. This one is nobody else's.
PRIVATE_SEED = 0x67726164
_STALE = (
    "The tf.function {name} was traced again for this report, and its cached trace reads other variables. "
    "If the model changed after the first call, create the tf.function anew."
)


class SavedVariables(Owner):
    """The values of variables from before their first write."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}

    def before_write(self, handle: Any) -> None:
        if (key := internals.tensor_id(handle)) not in self._saved and (value := read(handle)) is not None:
            self._saved[key] = (handle, value)

    def shift(self, handle: Any) -> None:
        """Give a variable other values until `restore`."""
        if (value := read(handle)) is not None:
            self.before_write(handle)
            with internals.stop_recording(), tf.device(handle.device):
                offsets = tf.reshape(0.1 * tf.cos(tf.range(tf.size(value), dtype=tf.float32)), value.shape)
                tf.raw_ops.AssignVariableOp(resource=handle, value=value + tf.cast(offsets, value.dtype))

    def restore(self) -> None:
        with internals.stop_recording():
            for handle, value in self._saved.values():
                with suppress(tf.errors.NotFoundError), tf.device(handle.device):
                    tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def read(handle: Any) -> Any:
    """The value behind a handle, or None if it is no initialised variable. Writes will not change it."""
    return Reader({"": handle}).read().get("")


class Reader:
    """As `read`, for many handles and many times."""

    def __init__(self, handles: Mapping[str, Any]) -> None:
        self._by_device: dict[str, list[tuple[str, Any, Any]]] = {}
        for name, handle in handles.items():
            if (dtype := internals.stored_type(handle)) is not None:
                self._by_device.setdefault(handle.device, []).append((name, handle, dtype))

    def read(self) -> dict[str, Any]:
        values = {}
        for device, variables in self._by_device.items():
            with internals.stop_recording(), tf.device(device):
                for name, handle, dtype in variables:
                    with suppress(tf.errors.OpError):
                        values[name] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        return values


@contextmanager
def private_randomness() -> Iterator[None]:
    """Draw the same numbers in every such block, and none from the user's sequences."""
    counter = itertools.count()

    def seeds(_: Original, op_seed: Any) -> tuple[int, int]:
        return PRIVATE_SEED, op_seed % 2**31 if isinstance(op_seed, int) else next(counter)

    def draw(
        stateless: Original, names: tuple[str, ...], original: Original, *args: Any, **kwargs: Any
    ) -> Any:
        if not tf.executing_eagerly():
            return original(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | {
            name: kwargs[name] for name in names if name in kwargs
        }
        return stateless(seed=[PRIVATE_SEED, next(counter)], **given)

    draws = {
        "uniform draws": (tf.raw_ops.StatelessRandomUniform, ("shape", "dtype")),
        "integer draws": (tf.raw_ops.StatelessRandomUniformInt, ("shape", "minval", "maxval")),
        "normal draws": (tf.raw_ops.StatelessRandomNormal, ("shape", "dtype")),
        "truncated draws": (tf.raw_ops.StatelessTruncatedNormal, ("shape", "dtype")),
    }
    with ExitStack() as stack:
        stack.enter_context(internals.hook("random seeds", seeds))
        for what, (stateless, names) in draws.items():
            stack.enter_context(internals.hook(what, partial(draw, stateless, names)))
        yield


class FreshFunctions:
    """Calls a copy of each tf.function, since a tape inside one shows only while it is traced."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}

    @contextmanager
    def substituted(self, *, eagerly: bool) -> Iterator[None]:
        """With `eagerly` the user's functions are not traced at all, so that every value in them is seen."""
        with internals.hook("function calls", partial(self._call, eagerly)):
            yield

    def caveats(self) -> list[str]:
        found = []
        for function, copy in self._copies.values():
            old, new = (list(map(_variables_of, internals.traces_of(each))) for each in (function, copy))
            if any(old) and new and not any(fresh <= cached for fresh in new for cached in old):
                found.append(_STALE.format(name=getattr(function, "__name__", "function")))
        return found

    def _call(self, eagerly: bool, original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_plain_function(function):
            return original(function, *args, **kwargs)
        is_tensorflows = str(getattr(function.python_function, "__module__", "")).startswith("tensorflow.")
        if eagerly and tf.executing_eagerly() and not is_tensorflows:
            args, kwargs = tf.nest.map_structure(_as_tensor, (args, kwargs))
            return function.python_function(*args, **kwargs)
        if id(function) not in self._copies:
            self._copies[id(function)] = (function, internals.untraced_copy(function))
        return original(self._copies[id(function)][1], *args, **kwargs)


def _as_tensor(value: Any) -> Any:
    return tf.constant(value) if isinstance(value, np.ndarray) else value


def _variables_of(trace: Any) -> set[int]:
    return {id(variable) for variable in trace.trainable_variables}
