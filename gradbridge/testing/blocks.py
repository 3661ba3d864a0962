"""The pieces of a framework from which the conformance kit builds its programs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradbridge.evidence.vocabulary import CutCause

Operation = Callable[[Any], Any]


@dataclass(frozen=True)
class Blocks:
    """A few operations of one framework. Its values must also support `+`, `-` and `*`.

    Write each operation as a function or lambda in your test file: the kit checks that a fault is blamed
    on a line of that function. An optional block is a claim, and the kit checks each claim that is made.
    """

    backend: str
    parameter: Operation
    """Makes a trainable parameter from a float32 NumPy array."""
    value: Operation
    """Gives a parameter's current value as a NumPy array."""
    sum: Operation
    tanh: Operation
    gradients: Callable[[Callable[[Any], Any], dict[str, Any]], Mapping[str, Any]]
    """The framework's own gradients of `loss(params)`, by name, as NumPy arrays or None."""
    cuts: Mapping[CutCause, Operation] = field(default_factory=dict)
    """For each cause, an operation that keeps its input's shape and dtype and cuts the gradient that way.
    Its result must depend on its input, and be at least 1 where that is."""
    relu: Operation | None = None
    """Claims `zero`, and its place."""
    sqrt: Operation | None = None
    """Claims `nonfinite/backward`, and its place."""
    log: Operation | None = None
    """Claims `nonfinite/forward` and `nonfinite_loss`, and their place."""
    failing: Operation | None = None
    """Claims `error`: an operation whose backward pass raises."""
    frozen_parameter: Operation | None = None
    """Claims `frozen/not_trainable`."""
    integer_parameter: Operation | None = None
    """Claims `frozen/integer_dtype`. It is given an int32 array."""
    stateful: Callable[[], tuple[Any, Callable[[Any], Any], Callable[[], Any]]] | None = None
    """Makes (params, loss, read): `loss(params)` changes some state, and `read()` gives that as an array."""
    sparse_rows: Callable[[Any, Any, tuple[int, int]], Any] | None = None
    """Claims densifying: makes a sparse gradient from row numbers, which may repeat, the rows and a shape."""
    trains: bool = False
    """Claims `value_and_grad`."""
    wrap: Callable[[Callable[[Any], Any]], Any] = lambda loss: loss
    """Applied to every loss, to compile it for example."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments for every call, such as `feed`."""
    known_gaps: Mapping[str, str] = field(default_factory=dict)
    """The names of checks that are expected to fail, with the reasons. One that passes is then a failure."""
