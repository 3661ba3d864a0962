"""Prints the table of docs/performance.md: python -m tests.benchmarks [PART ...] [FRAMEWORK ...]"""

import os
import platform
import sys

from tests.benchmarks import lockstep, scaling
from tests.benchmarks.measuring import in_new_process

PARTS = ["run", "calls", "tools", "scaling"]
COLUMNS = {"torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow", "theano": "PyTensor"}


def figures(part, framework):
    """Each row's name and value."""
    module = f"tests.benchmarks.{framework}_figures"
    if part == "run":
        for trainer in ["trainer", "compiled_trainer"] if framework == "tensorflow" else ["trainer"]:
            yield from lockstep.figures(module, trainer).items()
    elif part == "calls":
        yield from in_new_process(module, "figures").items()
    elif part == "tools":
        yield from in_new_process("tests.benchmarks.tools", "figures", framework).items()
    else:
        yield from scaling.figures(framework).items()


def main(words):
    if unknown := set(words) - {*PARTS, *COLUMNS}:
        sys.exit(f"There is no {unknown.pop()!r}. Choose from {', '.join([*PARTS, *COLUMNS])}.")
    frameworks = [name for name in COLUMNS if name in words] or list(COLUMNS)
    rows = {}
    for part in [name for name in PARTS if name in words] or PARTS:
        # On one core no thread spins while it waits for another, so CPU time measures work.
        if part != "run":
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
            os.environ["OMP_NUM_THREADS"] = "1"
        for framework in frameworks:
            for row, value in figures(part, framework):
                rows.setdefault(row, {name: [] for name in frameworks})[framework].append(f"{value:.2f}")
                print(f"{COLUMNS[framework]}: {row}: {value:.2f}", file=sys.stderr, flush=True)
    print(f"{platform.machine()}, Python {platform.python_version()}\n")
    print(f"| | {' | '.join(COLUMNS[name] for name in frameworks)} |\n|{' --- |' * (len(frameworks) + 1)}")
    for row, cells in rows.items():
        print(f"| {row} | {' | '.join(' / '.join(values) for values in cells.values())} |")


if __name__ == "__main__":
    main(sys.argv[1:])
