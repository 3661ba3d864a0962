"""Finding the user's `tf.custom_gradient` rules, and calling each alone."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gradbridge.plugin import (
    Application,
    CustomRule,
    Location,
    UnverifiableError,
    Verifier,
    swallowed,
    users_definition,
)
from gradbridge.toolkit.hooks import Guard
from gradbridge_tensorflow import internals, state
from gradbridge_tensorflow.internals import patches
from gradbridge_tensorflow.tracing import places
from gradbridge_tensorflow.tracing.rules import gradient_override
from gradbridge_tensorflow.tracing.walk import bodies_of

Original = Callable[..., Any]
MAX_SIGHTINGS = 500
"""A function that has been applied eagerly this often is left alone."""
_SYMBOLIC = object()


class _Call(NamedTuple):
    """A rule that a gradient has arrived at."""

    rule: CustomRule
    function: Any
    arguments: Any
    """The positional and the keyword arguments."""
    live: Sequence[int]
    """Positions among the flattened arguments, followed by the variables."""
    variables: Sequence[Any]


class Listener:
    """An eager call is offered with its inputs. One in a graph waits for `offer` to supply them."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._sightings: Counter[object] = Counter()
        self.in_graphs: dict[str, tuple[_Call, int]] = {}
        """By the name under which the gradient is registered, with the number of the rule's results."""

    @contextmanager
    def hooked(self, guard: Guard | None = None) -> Iterator[None]:
        with (
            patches.hook("custom gradients", self._around, guard, all_threads=True),
            patches.hook("symbolic custom gradients", self._around, guard, all_threads=True),
        ):
            yield

    def wanted_in(self, graph: Any) -> dict[str, Any]:
        """The operations that stand for rules whose inputs are wanted, by the name of each gradient."""
        names = {name for name, (call, _) in self.in_graphs.items() if self._verifier.wants(call.rule)}
        operations = _operations(graph) if names else ()
        return {
            name: operation for operation in operations if (name := gradient_override(operation)) in names
        }

    def arguments_of(self, name: str) -> slice:
        """Where the rule's arguments are among the inputs of its operation."""
        call, results = self.in_graphs[name]
        return slice(results, results + len(tf.nest.flatten(call.arguments)))

    def offer(self, name: str, arguments: Sequence[Any]) -> None:
        """An argument that is not known is None."""
        call = self.in_graphs[name][0]
        self._verifier.offer(call.rule, partial(_Application, call, arguments))

    def _around(self, original: Original, function: Any, args: Any, kwargs: Any) -> Any:
        key, is_eager = getattr(function, "__code__", None), tf.executing_eagerly()
        if self._sightings[key] >= MAX_SIGHTINGS or not users_definition(function, places.LOCATOR):
            return original(function, args, kwargs)
        if is_eager:
            self._sightings[key] += 1
        applied, given = places.here(), tf.nest.flatten((args, kwargs))
        watched = internals.are_watched(given)
        registered: list[tuple[str, int]] = []

        def arrived(backward: Any, sent: Any, variables: Sequence[Any]) -> None:
            gradients = tf.nest.flatten(sent[0] if variables else sent)
            # No tape shows inside a loop's body. There the rule itself says which inputs it serves.
            live = [
                index
                for index, value in enumerate(given)
                if _is_float(value) and (watched[index] if watched else _is_served(gradients, index))
            ]
            live += range(len(given), len(given) + len(variables))
            names = [*_argument_names(function, args, kwargs), *(variable.name for variable in variables)]
            location = _definition(backward) or _definition(function)
            rule = CustomRule(function.__name__, location, applied, tuple(names[index] for index in live))
            if is_eager and self._verifier.enabled:
                call = _Call(rule, function, (args, kwargs), live, variables)
                self._verifier.offer(rule, partial(_Application, call, given))
                return
            self._verifier.offer(rule)
            if self._verifier.enabled and registered:
                arguments = tf.nest.map_structure(lambda _: _SYMBOLIC, (args, kwargs))
                name, results = registered[0]
                self.in_graphs[name] = _Call(rule, function, arguments, live, variables), results

        result = original(_noting(function, arrived), args, kwargs)
        if not is_eager:
            with swallowed("finding a custom gradient in its graph"):
                results = tf.nest.flatten(result)
                registered.append((gradient_override(results[0].op), len(results)))
        return result


def _noting(function: Any, arrived: Callable[..., None]) -> Any:
    """The same function, whose rule tells `arrived` when it has run."""

    @functools.wraps(function)
    def forward(*args: Any, **kwargs: Any) -> Any:
        result, rule = function(*args, **kwargs)

        def backward(*upstream: Any, **named: Any) -> Any:
            sent = rule(*upstream, **named)
            with swallowed("noting a custom gradient"):
                arrived(rule, sent, list(named.get("variables") or ()))
            return sent

        return result, internals.with_signature_of(rule, backward)

    return forward


def _operations(graph: Any) -> Iterator[Any]:
    for operation in graph.get_operations():
        yield operation
        for body in filter(None, bodies_of(operation) or ()):
            yield from _operations(body)


def _definition(function: Any) -> Location | None:
    location = users_definition(function, places.LOCATOR)
    return None if places.is_translated(location) else location


def _argument_names(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    own = inspect.signature(function).parameters.values()
    names = [p.name for p in own if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {index + 1}" for index in range(len(names), len(args))]
    return [
        f"{name}[{index}]" if tf.nest.is_nested(value) else name
        for name, value in [*zip(names, args, strict=False), *sorted(kwargs.items())]
        for index in range(len(tf.nest.flatten(value)))
    ]


def _is_float(value: Any) -> bool:
    return isinstance(value, (tf.Tensor, tf.Variable)) and (value.dtype.is_floating or value.dtype.is_complex)


def _is_served(gradients: Sequence[Any], index: int) -> bool:
    gradient: Any = gradients[index] if index < len(gradients) else None
    return tf.is_symbolic_tensor(gradient) and gradient.op.type not in ("ZerosLike", "Const", "Fill")


class _Application(Application):
    def __init__(self, call: _Call, given: Sequence[Any]) -> None:
        shells = tf.nest.flatten(call.arguments)
        if any(value is None and shell is _SYMBOLIC for value, shell in zip(given, shells, strict=True)):
            raise UnverifiableError("its inputs were not seen in the compiled step. With --eager they are")
        self._call, self._given = call, [*given, *call.variables]
        self.holders = [call.function, call.arguments]

    @cached_property
    def values(self) -> Sequence[Any]:  # type: ignore[override]
        tensors = [tf.convert_to_tensor(self._given[index]) for index in self._call.live]
        self.is_half = any(tensor.dtype.size < 4 for tensor in tensors)
        return [np.array(_widened(tensor, is_double=False)) for tensor in tensors]

    def forward(self, values: Sequence[Any]) -> list[Any]:
        results = list(filter(_is_float, self._apply(values)[0]))
        if any(result.dtype.size < 4 for result in results):
            raise UnverifiableError.half_precision()
        return [np.array(result) for result in results]

    def backward(self, values: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        results, rule = self._apply(values)
        remaining, variables = iter(upstream), list(self._call.variables)
        sent = [tf.constant(next(remaining)) if _is_float(each) else tf.zeros_like(each) for each in results]
        for_arguments, for_variables = rule(*sent, variables=variables) if variables else (rule(*sent), ())
        gradients = tf.nest.flatten(for_arguments)
        gradients += [None] * (len(self._given) - len(variables) - len(gradients)) + list(for_variables)
        chosen = (gradients[index] for index in self._call.live)
        return [None if each is None else np.array(tf.convert_to_tensor(each)) for each in chosen]

    def _apply(self, values: Sequence[Any]) -> tuple[list[Any], Any]:
        is_double = any(value.dtype != own.dtype for value, own in zip(values, self.values, strict=True))
        count = len(self._given) - len(self._call.variables)
        flat = [_widened(each, is_double) for each in self._given[:count]]
        for index, value in zip(self._call.live, values, strict=True):
            if index < count:
                flat[index] = tf.constant(value)
            else:
                self._given[index].assign(tf.constant(value))
        args, kwargs = tf.nest.pack_sequence_as(self._call.arguments, flat)
        result, rule = self._call.function(*args, **kwargs)
        return [tf.convert_to_tensor(each) for each in tf.nest.flatten(result)], rule

    @contextmanager
    def isolated(self) -> Iterator[None]:
        saved = state.SavedVariables()
        with ExitStack() as stack:
            stack.enter_context(internals.eager_mode())
            stack.enter_context(internals.stop_recording())
            stack.enter_context(internals.kept_seed_sequence())
            stack.callback(saved.restore)
            stack.enter_context(saved.under(tf.distribute.get_strategy()))
            stack.enter_context(state.Randomness().repeated())
            stack.enter_context(state.FreshFunctions().substituted(eagerly=True))
            switches = tf.config.experimental
            stack.callback(
                switches.enable_tensor_float_32_execution, switches.tensor_float_32_execution_enabled()
            )
            switches.enable_tensor_float_32_execution(False)
            yield


def _widened(value: Any, is_double: bool) -> Any:
    if not isinstance(value, tf.Tensor) or not _is_float(value):
        return value
    if is_double:
        return tf.cast(value, tf.complex128 if value.dtype.is_complex else tf.float64)
    return tf.cast(value, tf.float32) if value.dtype.size < 4 else value
