"""CPU time and memory, always as a ratio of two things measured in the same run."""

import gc
import json
import os
import statistics
import subprocess
import sys
import time

HEALTHY = "`diagnose`, healthy"
WITH_NAN = "`diagnose`, with a NaN"
PEAK = "`diagnose`, peak memory"
VALUE_AND_GRAD = "`value_and_grad`"
DENSIFY = "`densify`, against the native call"
NAN_CHECK = "peer: the framework's NaN check"


def seconds_of(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def time_ratio(work, baseline, pairs=25):
    """The median of alternating pairs, so that drift in the machine's speed cancels."""
    baseline(), work()
    return statistics.median(seconds_of(work) / seconds_of(baseline) for _ in range(pairs))


def in_new_process(module, function, *arguments):
    imports = f"from {module} import {function} as work; from {__name__} import answer"
    program = f"{imports}; answer(work(*{arguments!r}))"
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def answer(result):
    print(json.dumps(result), flush=True)
    os._exit(0)  # Freeing a large graph takes long.


def cost_of(work):
    """Its seconds, and its peak in MiB above what the process held before."""
    before = reset_peak()
    return seconds_of(work), status_mib("VmHWM") - before


def peak_ratio(module, work, baseline):
    """Each runs in a new process, through the module's function `cost`."""
    (_, peak), (_, plain) = (in_new_process(module, "cost", name) for name in (work, baseline))
    return peak / plain


def reset_peak():
    """The resident MiB, which from now on are the high-water mark."""
    gc.collect()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    return status_mib("VmRSS")


def status_mib(key):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) / 1024 for line in file if line.startswith(key))
