"""Timing and memory, always as a ratio of two things measured in the same run."""

import contextlib
import gc
import io
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import gradbridge


class Figure(NamedTuple):
    work: str
    against: str
    ratio: float
    target: float | None = None
    """None for the rows of other tools, which are there for comparison."""
    peak_mib: float | None = None


def time_ratio(work, baseline, seconds=3.0, at_least=5):
    """The median ratio of interleaved timings, so that drift in the machine's speed cancels."""
    baseline(), work()
    ratios, deadline = [], time.perf_counter() + seconds
    while len(ratios) < at_least or time.perf_counter() < deadline:
        ratios.append(seconds_of(work) / seconds_of(baseline))
    return statistics.median(ratios)


def scaling_times(work, against, large, small, at_least=3):
    """Ten times the size. The second row shows how much of the excess is Python's cycle collector."""
    yield Figure(work, against, time_ratio(large, small, at_least=at_least), 12)
    gc.disable()
    try:
        ratio = time_ratio(large, small, at_least=at_least)
    finally:
        gc.enable()
    yield Figure("the same, with the cycle collector off", against, ratio)


def watched_ratio(step, steps=7, rounds=80):
    """The median ratio of alternating blocks of eager steps, each with one of the watch's periodic checks.

    Single steps cannot be interleaved, since a watch would see them all.
    """

    def block():
        step()  # The traced one.
        return sum(seconds_of(step) for _ in range(steps))

    def watched_block():
        with contextlib.redirect_stderr(io.StringIO()), gradbridge.watch(steps=1):
            return block()

    return statistics.median(watched_block() / block() for _ in range(rounds))


def compiled_watch_figures(compile_step, against):
    """Totals of interleaved steps, not medians, so that the periodic checks count."""
    alone, figures = compile_step(), []
    alone()  # Compiled before the watch, so its calls pass straight through.
    with contextlib.redirect_stderr(io.StringIO()), gradbridge.watch():
        watched = compile_step()
        for _ in range(10):
            watched()
        for span, steps in (("steps 11 to 200", 190), ("steps 201 to 432", 232)):
            pairs = [(seconds_of(watched), seconds_of(alone)) for _ in range(steps)]
            with_watch, without = map(sum, zip(*pairs, strict=True))
            figures.append(Figure(f"watch, {span}", against, with_watch / without, 1.03))
    return figures


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_mib(module, function, *arguments):
    """The peak memory of `function(*arguments)()`, above what its set-up holds, in a new process."""
    program = (
        f"from {module} import {function} as prepare; from {__name__} import _print_peak; "
        f"_print_peak(prepare(*{arguments!r}))"
    )
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True)
    return float(done.stdout.split()[-1])


def _print_peak(work):
    gc.collect()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the high-water mark of resident memory.
    before = _status_mib("VmRSS")
    work()
    print(_status_mib("VmHWM") - before)


def _status_mib(key):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) / 1024 for line in file if line.startswith(key))
