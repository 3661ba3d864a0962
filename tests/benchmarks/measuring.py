"""Timing and memory, always as a ratio of two things measured in the same run."""

import contextlib
import cProfile
import gc
import io
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from typing import NamedTuple

import gradbridge
from gradbridge.contract.dense import DenseRequest
from gradbridge.gradients.dense import DEFAULT_MAX_BYTES
from gradbridge.watching.monitor import EARLY_INTERVAL


class Figure(NamedTuple):
    work: str
    against: str
    ratio: float
    target: float | None = None
    """None for the rows of other tools, which are there for comparison."""
    peak_mib: float | None = None


def time_ratios(works, baseline, seconds=3.0, at_least=5):
    """The median ratios of interleaved timings, so that drift in the machine's speed cancels."""
    for work in (baseline, *works):
        work()
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < at_least or time.perf_counter() < deadline:
        rounds.append([seconds_of(work) / seconds_of(baseline) for work in works])
    return [statistics.median(ratios) for ratios in zip(*rounds, strict=True)]


def time_ratio(work, baseline, seconds=3.0, at_least=5):
    return time_ratios([work], baseline, seconds, at_least)[0]


def densify_profile(name, matrix, densifier, floor, native, against, finish=lambda dense: dense):
    """The figure of `densify`, and those of the backend's own `densifier` and of the `floor`."""
    request = DenseRequest("", None, DEFAULT_MAX_BYTES, False, True, ())
    ways = (gradbridge.densify, partial(densifier, request=request), floor, native)
    *works, baseline = (lambda way=way: finish(way(matrix)) for way in ways)
    whole, direct, least = time_ratios(works, baseline, seconds=15)
    yield Figure(f"densify, {name}", against, whole, 1.1)
    yield Figure(f"{name}: the backend's part alone", against, direct)
    yield Figure(f"{name}: floor, one pass over the indices and the native call", against, least)


def watched_ratio(step, steps=EARLY_INTERVAL, rounds=120):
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


class Cost(NamedTuple):
    seconds: float
    peak_mib: float
    """Above what the set-up holds."""
    collecting: float
    """The seconds that went to Python's cycle collector."""


def cost_of(module, function, *arguments):
    """The cost of `function(*arguments)()` in a new process."""
    return Cost(*_in_new_process(_print_cost, module, function, arguments))


def calls_of(module, function, *arguments):
    """The number of Python and built-in calls that it makes, which no state of the machine changes."""
    return _in_new_process(_print_calls, module, function, arguments)[0]


def _in_new_process(printer, module, function, arguments):
    program = (
        f"from {module} import {function} as prepare; "
        f"from {__name__} import {printer.__name__} as printer; printer(prepare(*{arguments!r}))"
    )
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True)
    return [float(number) for number in done.stdout.splitlines()[-1].split()]


def peak_mib(module, function, *arguments):
    return cost_of(module, function, *arguments).peak_mib


def _print_cost(work):
    gc.collect()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the high-water mark of resident memory.
    before, collecting = _status_mib("VmRSS"), [0.0]

    def time_collector(phase, info):
        collecting[0] += time.perf_counter() * (1 if phase == "stop" else -1)

    gc.callbacks.append(time_collector)
    seconds = seconds_of(work)
    _finish(seconds, _status_mib("VmHWM") - before, collecting[0])


def _print_calls(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    _finish(sum(entry.callcount for entry in profile.getstats()))


def _finish(*numbers):
    print(*numbers, flush=True)
    os._exit(0)  # Freeing a large graph takes long, and is no part of the figure.


def _status_mib(key):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) / 1024 for line in file if line.startswith(key))
