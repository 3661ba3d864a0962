"""Finding the step in which a fault began, by running kept calls again."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from gradbridge.evidence.measurements import Gradient
from gradbridge.evidence.observation import Observation
from gradbridge.watching.calls import Call
from gradbridge.watching.keeping import Keeper
from gradbridge.watching.schedule import MAX_SAVED_CALLS

_STRETCH = 8
"""So many faulty steps in a row are seldom a pause."""
Sound = Callable[[Observation], set[str]]
"""Gives the parameters that do not have the fault."""


class Row(NamedTuple):
    """A parameter's latest steps, all with the fault."""

    steps: list[int]
    start: int
    """It has no other step from this one on."""
    is_whole: bool
    """The one before them was seen to be sound."""


def rows_before(found_in: int, last_seen: Mapping[str, int], kept: Keeper, sound: Sound) -> dict[str, Row]:
    """Go back step by step, at most to where each was last seen. Halving would stop at an earlier pause."""
    rows, faulty = {}, {name: [found_in] for name in last_seen}
    steps = range(max(min(last_seen.values()) + 1, kept.unbroken_since(found_in)), found_in)
    steps = _narrowed(steps, faulty, kept, sound)
    for step, observation in _backwards(steps, kept):
        for name in sound(observation) & faulty.keys():
            rows[name] = Row(faulty.pop(name), step + 1, True)
        if not faulty:
            break
        for name in {parameter.name for parameter in observation.parameters} & faulty.keys():
            faulty[name].append(step)
    return rows | {name: Row(seen, steps.start, False) for name, seen in faulty.items()}


def _narrowed(steps: range, names: Collection[str], kept: Keeper, sound: Sound) -> range:
    """The samples of a very long loop lie too far apart to walk, so halve by stretches of steps."""

    def is_faulty(start: int) -> bool:
        stretch = _backwards(range(start, min(start + _STRETCH, steps.stop)), kept)
        return all(sound(observation).isdisjoint(names) for _, observation in stretch)

    if len(steps) <= MAX_SAVED_CALLS:
        return steps
    onset = bisect_left(steps, True, key=is_faulty)
    return steps[max(onset - _STRETCH, 0) : onset + 4 * _STRETCH]


def _backwards(steps: range, kept: Keeper) -> Iterator[tuple[int, Observation]]:
    for call in reversed(list(kept.calls)):
        left, count = range(max(steps.start, call.steps.start), min(steps.stop, call.steps.stop)), 1
        while left:  # A loop runs from its start for each batch, so the batches grow.
            for observation in reversed(call.measure(left[-count:])):
                yield call.steps.start + observation.index, observation
            left, count = left[:-count], 4 * count


def nan_onsets(call: Call, written_in: int) -> list[int]:
    """Where each row of steps with NaN or Inf begins. If the last has none, an update wrote them."""
    steps = call.steps
    if (pulses := call.replayable.pulses(call.inputs())) is None:
        index = bisect_left(steps[:-1], True, key=lambda step: any(map(is_sick, call.measure([step]))))
        is_seen = not index or any(each.gradients for each in call.measure([steps[index - 1]]))
        return [steps[index]] if is_seen else []
    finite = [True, *(each.finite for each in pulses[: len(steps)])]
    onsets = [step for step, *pair in zip(steps, finite, finite[1:], strict=False) if pair == [True, False]]
    return sorted({*onsets, written_in}) if finite[-1] else onsets


def with_gradient(observation: Observation) -> set[str]:
    return {name for name, norm in _norms(observation).items() if norm}


def with_finite_gradient(observation: Observation) -> set[str]:
    return {name for name, norm in _norms(observation).items() if math.isfinite(norm)}


def is_sick(observation: Observation, with_weights: bool = True) -> bool:
    numbers = [*_norms(observation).values(), *(observation.losses or {}).values()]
    weights = (observation.weights or {}).values() if with_weights else ()
    return not all(map(math.isfinite, numbers)) or any(math.isnan(weight.norm) for weight in weights)


def _norms(observation: Observation) -> dict[str, float]:
    gradients = (observation.gradients or {}).items()
    return {name: gradient.norm for name, gradient in gradients if isinstance(gradient, Gradient)}
