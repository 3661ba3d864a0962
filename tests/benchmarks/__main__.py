"""Prints the figures as Markdown tables: python -m tests.benchmarks [GROUP ...]"""

import importlib
import os
import platform
import subprocess
import sys

GROUPS = ["torch", "torch_phases", "jax", "tensorflow", "theano", "scaling"]


def print_rows(group):
    for figure in importlib.import_module(f"tests.benchmarks.{group}_figures").figures():
        target = "" if figure.target is None else f"{figure.target:g}"
        missed = " (missed)" if figure.target is not None and figure.ratio > figure.target else ""
        peak = "" if figure.peak_mib is None else f"{figure.peak_mib:.0f}"
        print(
            f"| {figure.work} | {figure.against} | {figure.ratio:.2f} | {target}{missed} | {peak} |",
            flush=True,
        )


def main(groups):
    if unknown := set(groups) - set(GROUPS):
        sys.exit(f"There is no group named {unknown.pop()!r}. Choose from {', '.join(GROUPS)}.")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for group in groups:
        print(f"\n## {group}\n\n| Work | Against | Ratio | Target | Peak MiB |\n{'| --- ' * 5}|", flush=True)
        # A process each, so that one framework's threads and heap do not slow the next.
        program = f"from tests.benchmarks.__main__ import print_rows; print_rows({group!r})"
        subprocess.run([sys.executable, "-c", program], check=True)


if __name__ == "__main__":
    main(sys.argv[1:] or GROUPS)
