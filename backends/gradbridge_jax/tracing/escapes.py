"""Tracing a loss that needs concrete values: one that branches in Python, or calls NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from gradbridge.plugin import Nudge, intercept
from gradbridge_jax import internals, recognition
from gradbridge_jax.jaxprs.trees import is_inexact
from gradbridge_jax.tracing.recorder import Recorder


class Concrete(jax.core.Tracer):
    """A value that depends on a parameter. It gives itself up to Python on request, and that is noted."""

    __slots__ = ("peeked", "recorder", "value")

    def __init__(self, recorder: EagerRecorder, value: Any) -> None:
        super().__init__(recorder, jax.typeof(value))
        self.recorder, self.value, self.peeked = recorder, value, None

    def _leave(self, op: str, convert: Callable[[Any], Any], refused: bool = False) -> Any:
        return self.recorder.release(self, op, convert(self.value), refused)

    def to_concrete_value(self) -> Any:
        """JAX asks for this itself, to index by a mask or to size an array. Floats it only inspects."""
        if is_inexact(self.aval) or jax.dtypes.issubdtype(self.dtype, jax.dtypes.extended):
            return self.value
        if self.peeked is None:
            self.peeked = self._leave("a concrete index or size", np.asarray)
        return self.peeked

    def __bool__(self) -> bool:
        return bool(self._leave("bool", bool))

    def __int__(self) -> int:
        return int(self._leave("int", int))

    def __index__(self) -> int:
        return int(self._leave("an index", lambda value: value.__index__()))

    def item(self, *index: int) -> Any:
        return self._leave("item", lambda value: value.item(*index))

    def __float__(self) -> float:
        return float(self._leave("float", float, refused=True))

    def __complex__(self) -> complex:
        return complex(self._leave("complex", complex, refused=True))

    def __format__(self, spec: str) -> str:
        return format(self._leave("format", np.asarray, refused=True) if spec else self.value, spec)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._leave("NumPy", np.array, refused=True), dtype)

    def tolist(self) -> Any:
        return self._leave("tolist", lambda value: value.tolist(), refused=True)

    def block_until_ready(self) -> Concrete:
        return self


class EagerRecorder(Recorder):
    def __init__(self, nudge: Nudge | None) -> None:
        super().__init__()
        self._nudge = nudge
        self._ref_contents: dict[int, tuple[Any, Any]] = {}
        self.escapes = 0
        self.approximated = False
        """Inside a vmap, NumPy was given the first example in place of each."""

    def add_parameter(self, value: Any) -> Concrete:
        tracer = Concrete(self, jax.numpy.asarray(value))
        self.add_input(tracer)
        self.values[-1] = tracer.value
        return tracer

    def release(self, tracer: Concrete, op: str, converted: Any, refused: bool) -> Any:
        """Note an escape, and return what the user's code gets."""
        self.note_escape(tracer, op, refused)
        self.escapes += 1
        return self._nudge(self.escapes - 1, converted) if self._nudge else converted

    @contextmanager
    def active(self) -> Iterator[None]:
        saved = set(self._ref_contents)
        try:
            with super().active(), intercept(jax.core.Tracer, "__array__", self._array_inside_vmap):
                yield
        finally:
            for key in set(self._ref_contents) - saved:
                ref, contents = self._ref_contents.pop(key)
                ref[...] = contents

    def add_input(self, value: Any) -> Any:
        if recognition.is_ref(value):
            with jax.extend.core.set_current_trace(self.parent_trace):
                self._ref_contents[id(value)] = (value, value[...])
        return super().add_input(value)

    def run(self, primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        results = super().run(primitive, list(map(unwrapped, operands)), params)
        return self._wrapped(results, operands)

    def run_equation(self, eqn: Any, operands: Sequence[Any]) -> list[Any]:
        return self._wrapped(super().run_equation(eqn, list(map(unwrapped, operands))), operands)

    def _wrapped(self, results: list[Any], operands: Sequence[Any]) -> list[Any]:
        depends = any(isinstance(value, Concrete) or recognition.is_ref(value) for value in operands)
        return [Concrete(self, result) if depends else result for result in results]

    def _array_inside_vmap(self, original: Callable[..., Any], tracer: Any, *args: Any, **kwargs: Any) -> Any:
        batch, axes = internals.unbatched(tracer)
        if not isinstance(batch, Concrete):
            return original(tracer, *args, **kwargs)
        self.approximated = True
        array = batch.__array__(*args, **kwargs)
        for axis in axes:
            array = np.asarray(array.take(0, axis))
        return array


def unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, Concrete) else value
