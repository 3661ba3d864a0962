"""The `gradbridge` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import gradbridge
from gradbridge.cli import lookup, run
from gradbridge.errors import GradbridgeError
from gradbridge.render import terminal, text
from gradbridge.watching.watcher import DEFAULT_STEPS

WRONG_USAGE = 2
_OPTIONS_WITH_VALUES = ("--steps", "--ignore", "--json", "--html")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(text.visible(message))


def main(arguments: Sequence[str] | None = None) -> int:
    own, program = _split(sys.argv[1:] if arguments is None else list(arguments))
    options = _parser().parse_args(own)
    try:
        if options.command == "run":
            return run.run(program, options.steps, options.ignore, options.stop, options.json, options.html)
        if options.command == "show":
            return lookup.show(options.file, options.html)
        if options.command == "explain":
            return lookup.explain(options.kind, options.backend)
        return lookup.backends()
    except GradbridgeError as error:
        terminal.write(text.wrapped(f"gradbridge: {error}", "error"), sys.stderr)
        return WRONG_USAGE


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Part our arguments from the script's, which argparse would reorder or take for ours."""
    if arguments[:1] != ["run"]:
        return arguments, []
    index = 1
    while index < len(arguments) and arguments[index].startswith("-") and arguments[index] != "-m":
        if arguments[index] == "--":
            return arguments[:index], arguments[index + 1 :]
        index += 2 if arguments[index] in _OPTIONS_WITH_VALUES else 1
    return arguments[:index], arguments[index:]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gradbridge", description="Find out why a model gets no gradient, and on which line."
    )
    parser.add_argument("--version", action="version", version=f"gradbridge {gradbridge.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    watch = commands.add_parser(
        "run",
        help="run a training script and diagnose its gradients",
        usage="gradbridge run [options] (SCRIPT | -m MODULE) [its arguments]",
        epilog="Exit status: the script's if it failed, else 1 for problems or if no gradient call was seen, "
        "0 for none, and 2 for wrong usage.",
        allow_abbrev=False,
    )
    watch.add_argument(
        "--steps",
        type=int,
        default=DEFAULT_STEPS,
        metavar="N",
        help="how many gradient calls to trace in full (default: %(default)s)",
    )
    watch.add_argument("--stop", action="store_true", help="end the script after the traced steps")
    watch.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="turn the findings for these parameters into notes; may be repeated",
    )
    watch.add_argument("--json", type=Path, metavar="FILE", help="save the reports")
    watch.add_argument("--html", type=Path, metavar="FILE", help="save the reports as a page")

    show = commands.add_parser("show", help="print a saved report")
    show.add_argument("file", type=Path, metavar="FILE")
    show.add_argument("--html", type=Path, metavar="FILE", help="also save it as a page")

    explain = commands.add_parser("explain", help="explain a kind of finding, or list them all")
    explain.add_argument("kind", nargs="?", metavar="KIND")
    explain.add_argument("--backend", metavar="NAME", help="the framework of the examples")

    commands.add_parser("backends", help="list the backends, their frameworks' versions and load errors")
    return parser
