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
from gradbridge.watching.watcher import Watcher


def run(command: Sequence[str], json_file: Path | None, html_file: Path | None, **options: Any) -> int:
    """`options` are those of `watch`."""
    start = program.prepare(command)
    inputs = [Path(command[0])] if command[0] != "-m" else []
    json_file = json_file and checked_output(json_file, inputs)
    html_file = html_file and checked_output(html_file, [*inputs, *filter(None, [json_file])])

    def save(reports: Sequence[Report]) -> None:
        if json_file:
            write_atomically(json_file, json.dumps(encode_run(reports), indent=2, allow_nan=False) + "\n")
        if html_file:
            write_atomically(html_file, html.page(reports))

    watcher = Watcher(save=save if json_file or html_file else None, **options)
    save([])  # An earlier run's file must not pass for this one's if the script is killed early.
    watcher.__enter__()
    process, threads = os.getpid(), threading.enumerate()
    try:
        status = _run_to_the_end(start)
        program.wait_for_threads(threads)
    finally:
        if os.getpid() == process:  # A child that the script forked ends here too.
            watcher.__exit__(None, None, None)
    return status or (0 if watcher.ok or os.getpid() != process else 1)


def _run_to_the_end(start: Callable[[], object]) -> int:
    """The program's own exit status."""
    try:
        call_user_code(start)
    except StopWatching:
        return 0
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt as error:
        program.print_failure(error)
        # Left uncaught, it makes Python end by the signal, which is what a calling shell looks for.
        sys.excepthook = lambda *_: None
        raise
    except BaseException as error:
        program.print_failure(error)
        return 1
    return 0
