"""One application of a rule at one precision, as a function from arrays to a single real vector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradbridge.contract.custom_rules import Application, UnverifiableError
from gradbridge.debug import log_answer
from gradbridge.verifying.differences import Line

Direction = Mapping[int, Any]
"""A change of some of the inputs, by position."""
_MAX_RESULTS = 2**14


class Probe:
    """Of a large result only a sample is read, and only that sample gets an upstream gradient."""

    def __init__(self, application: Application, widened: bool = False) -> None:
        self.application = application
        self.random = np.random.default_rng(0)
        given = map(np.asarray, application.values)
        self.values = [v.astype(np.promote_types(v.dtype, "float64")) if widened else v for v in given]
        self.results = self.forward(self.values)
        if any(result.dtype == np.float16 for result in self.results):
            raise UnverifiableError.half_precision()
        self.eps = max(float(np.finfo(each.dtype).eps) for each in (*self.values, *self.results))
        self.noise = 0.0
        """The relative error of a function that was found to round more coarsely than its dtype."""
        sizes = [_reals(result).size for result in self.results]
        self._sample = [
            np.arange(size) if size <= _MAX_RESULTS else self.random.choice(size, _MAX_RESULTS, replace=False)
            for size in sizes
        ]
        self.base = self._sampled(self.results)

    def forward(self, values: Sequence[Any]) -> list[Any]:
        # Copies go in and come out, since a rule may work in place or reuse a buffer.
        return [np.array(result) for result in self.application.forward([v.copy() for v in values])]

    def is_repeatable(self) -> bool:
        return is_close(self._sampled(self.forward(self.values)), self.base, 16 * self.eps)

    def line(self, direction: Direction) -> Line:
        def at(distance: float) -> Any:
            moved = [
                np.asarray(value + distance * direction[index], value.dtype) if index in direction else value
                for index, value in enumerate(self.values)
            ]
            try:
                results = self.forward(moved)
                if [result.shape for result in results] == [result.shape for result in self.results]:
                    return self._sampled(results)
            except UnverifiableError:
                raise
            except Exception:
                log_answer("a step outside the rule's domain is left out")
            return np.full_like(self.base, np.nan)

        return at

    def pull_back(self, weights: Any) -> list[Any]:
        """The rule's gradients for an upstream gradient that has these values in the sample."""
        upstream, start = [], 0
        for result, chosen in zip(self.results, self._sample, strict=True):
            part = np.zeros(result.shape, result.dtype)
            _reals(part)[chosen] = weights[start : start + len(chosen)]
            upstream.append(part)
            start += len(chosen)
        return self.backward(upstream)

    def backward(self, upstream: Sequence[Any]) -> list[Any]:
        found = self.application.backward([v.copy() for v in self.values], [u.copy() for u in upstream])
        return [
            np.zeros_like(value) if gradient is None else np.array(gradient).reshape(value.shape)
            for value, gradient in zip(self.values, found, strict=True)
        ]

    def draw(self, shape: Any) -> Any:
        """Random values of either sign, none of them small."""
        uniform = self.random.uniform(-1, 1, shape)
        return np.asarray(uniform + np.copysign(0.5, uniform))

    def direction(
        self, group: Sequence[int], relative: bool, along: Sequence[Any] | None = None
    ) -> Direction:
        """A random change of these inputs, as large as they are.

        A `relative` one moves each value by its own size, so that it neither crosses zero nor leaves it.
        One `along` a gradient adds up in a scalar result, where a random one would drown in its rounding.
        """
        direction = {}
        for index in group:
            value = self.values[index]
            change = self.draw(value.shape)
            if np.iscomplexobj(value):
                change = change + 1j * self.draw(value.shape)
            if along is not None:
                signs = np.nan_to_num(along[index] / abs(along[index]))
                change = np.where(signs != 0, signs * abs(change), change)
            sizes = np.where(np.isfinite(value), abs(value), 0)
            typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
            change = change * (sizes if relative and sizes.any() else typical * np.isfinite(value))
            direction[index] = _within_structure(change, value)
        return direction

    def _sampled(self, results: Sequence[Any]) -> Any:
        parts = [_reals(result)[chosen] for result, chosen in zip(results, self._sample, strict=True)]
        return np.concatenate([np.zeros(0), *parts])


def is_close(first: Any, second: Any, share: float) -> bool:
    """Whether they differ by at most a share of the largest value."""
    largest = abs(second[np.isfinite(second)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, share * largest, equal_nan=True)


def _reals(array: Any) -> Any:
    return array.reshape(-1).view(array.real.dtype)


def _within_structure(change: Any, value: Any) -> Any:
    """A rule may take for granted that a matrix is symmetric or triangular, or that rows sum to 1."""
    if not value.ndim or value.shape[-1] < 2 or not value.any():
        return change
    if value.ndim > 1 and value.shape[-1] == value.shape[-2]:
        if is_close(value, value.swapaxes(-1, -2).conj(), 1e-5):
            return (change + change.swapaxes(-1, -2).conj()) / 2
        for triangle in (np.tril, np.triu):
            if np.array_equal(triangle(value), value):
                return triangle(change)
    if np.isrealobj(value) and (value >= 0).all() and np.allclose(value.sum(-1), 1, 0, 1e-5):
        return change - value * change.sum(-1, keepdims=True)
    return change
