"""Running a scan step by step, on plain values or on a tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gradbridge_theano.internals import Loop


class Rows(Protocol):
    """How to take the values in hand apart and put them together."""

    def number(self, value: Any) -> int: ...

    def split(self, value: Any) -> list[Any]: ...

    def join(self, rows: list[Any], length: int, like: Any) -> Any:
        """Stack rows and pad them with zeros to `length`. `like` is the symbolic variable of one row."""


def run_loop(
    loop: Loop,
    step: Callable[[list[Any]], list[Any]],
    results: Sequence[Any],
    inputs: Sequence[Any],
    rows: Rows,
) -> list[Any]:
    """The outputs of a scan. `results` are the symbolic outputs of `step`."""
    remaining = iter(inputs)
    count = rows.number(next(remaining))
    sequences = [rows.split(next(remaining)) for _ in range(loop.sequences)]
    states = [rows.split(next(remaining)) for _ in loop.taps]
    carried = [next(remaining) for _ in range(loop.carried)]
    lengths = [*map(len, states), *(rows.number(next(remaining)) for _ in range(loop.mapped))]
    fixed = list(remaining)
    if count < 0 or any(len(sequence) < count for sequence in sequences):
        raise ValueError(f"scan cannot take {count} steps over sequences of {[*map(len, sequences)]} rows.")

    starts = [-min(taps) for taps in loop.taps]
    writes = [*loop.written_taps, *[[0]] * (len(states) - len(loop.written_taps))]
    mapped: list[list[Any]] = [[] for _ in range(loop.mapped)]
    done = 0
    while done < count:
        past = [states[n][starts[n] + done + tap] for n, taps in enumerate(loop.taps) for tap in taps]
        outputs = iter(step([*(sequence[done] for sequence in sequences), *past, *carried, *fixed]))
        for n, taps in enumerate(writes):
            for tap in taps:
                states[n][starts[n] + done + tap] = next(outputs)
        for history in mapped:
            history.append(next(outputs))
        carried = [next(outputs) for _ in carried]
        done += 1
        if loop.conditional and rows.number(next(outputs)):
            break

    likes = iter(results)
    joined = []
    for n, history in enumerate([*states, *mapped]):
        like = [next(likes) for _ in (writes[n] if n < len(writes) else [0])][0]  # noqa: RUF015
        if n < len(loop.written_taps):
            joined.append(rows.join(history, lengths[n], like))
        else:
            written = done + (starts[n] if n < len(states) else 0)
            joined.append(rows.join(history[:written], lengths[n] - (count - done), like))
    return joined + carried
