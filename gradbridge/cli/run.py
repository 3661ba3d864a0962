"""`gradbridge run`."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gradbridge.cli import program
from gradbridge.cli.output import checked_output
from gradbridge.render import html
from gradbridge.report import Report
from gradbridge.saved.encoding import encode_run
from gradbridge.saved.files import write_atomically
from gradbridge.toolkit.locator import call_user_code
from gradbridge.watching.monitor import StopWatching
from gradbridge.watching.options import Options
from gradbridge.watching.watcher import Watcher


def run(
    script: list[str], is_module: bool, json_file: Path | None, html_file: Path | None, **options: Any
) -> int:
    """`script` includes its arguments. `options` are those of `watch`, and the whole `command`."""
    if script[:1] == ["--"]:  # argparse leaves the end of our options in the remainder.
        script = script[1:]
    if is_module:
        script = ["-m", *script]
    start = program.prepare(script)
    inputs = [Path(script[0])] if script[0] != "-m" else []
    json_file = json_file and checked_output(json_file, inputs)
    html_file = html_file and checked_output(html_file, [*inputs, *filter(None, [json_file])])

    def save(reports: Sequence[Report]) -> None:
        if json_file:
            write_atomically(json_file, json.dumps(encode_run(reports), indent=2, allow_nan=False) + "\n")
        if html_file:
            write_atomically(html_file, html.page(reports))

    watcher = Watcher(Options.checked(**options), save if json_file or html_file else None)
    save([])  # An earlier run's file must not pass for this one's if the script is killed early.
    watcher.__enter__()
    process, threads = os.getpid(), threading.enumerate()
    ending: BaseException | None = None
    try:
        ending = _run_to_the_end(start)
        status = _exit_status(ending)
        program.wait_for_threads(threads)
    finally:
        if os.getpid() == process:  # A child that the script forked ends here too.
            watcher.__exit__(None, ending, None)
    return status or (0 if watcher.ok or os.getpid() != process else 1)


def _run_to_the_end(start: Callable[[], object]) -> BaseException | None:
    try:
        call_user_code(start)
    except BaseException as error:
        return error
    return None


def _exit_status(ending: BaseException | None) -> int:
    """The program's own. Shows what `python` would."""
    if ending is None or isinstance(ending, StopWatching):
        return 0
    if isinstance(ending, SystemExit):
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    program.print_failure(ending)
    if isinstance(ending, KeyboardInterrupt):
        # Left uncaught, it makes Python end by the signal, which is what a calling shell looks for.
        sys.excepthook = lambda *_: None
        raise ending
    return 1
