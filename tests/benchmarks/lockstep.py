"""The cost of `gradbridge run`. One training runs under it and one plainly, and they take turns step by step.

They need a process each, since a watch sees every step of its own. The times are by the clock and on all
cores, as a user waits for them.
"""

import importlib
import subprocess
import sys
import tempfile
import time

from tests.benchmarks.measuring import reset_peak, status_mib

SPANS = {
    "`run`, step 1, with any compiling": slice(0, 1),
    "`run`, traced steps 2 to 10": slice(1, 10),
    "`run`, steps 11 to 300": slice(10, 300),
    "`run`, steps 301 to 500": slice(300, 500),
}
STEPS = max(span.stop for span in SPANS.values())


def figures(module, trainer):
    """Ratios of sums, not medians, so that the steps which are measured now and then count."""
    with tempfile.TemporaryFile("w+") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        processes = [
            subprocess.Popen([sys.executable, *start, "-m", __name__, module, trainer], **pipes)
            for start in (["-m", "gradbridge", "run"], [])
        ]
        try:
            watched, plain = zip(
                *([_step(process) for process in processes] for _ in range(STEPS)), strict=True
            )
        finally:
            for process in processes:
                process.communicate()
            log.seek(0)
            if any(process.returncode for process in processes):
                sys.exit(f"A healthy training failed or got a finding:\n{log.read()}")
    ratios = {
        row: sum(step[0] for step in watched[span]) / sum(step[0] for step in plain[span])
        for row, span in SPANS.items()
    }
    (_, above, whole), (_, plain_above, plain_whole) = watched[-1], plain[-1]
    return {
        **ratios,
        "`run`, peak memory of the process": whole / plain_whole,
        "`run`, peak memory above the set-up": above / plain_above,
    }


def _step(process):
    print(file=process.stdin, flush=True)
    return [float(number) for number in process.stdout.readline().split()]


def serve(module, trainer):
    """Train one step for each line of input, and answer with its seconds and the peak MiB so far."""
    step = getattr(importlib.import_module(module), trainer)()
    before = reset_peak()
    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
        peak = status_mib("VmHWM")
        print(seconds, peak - before, peak, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
