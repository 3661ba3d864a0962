"""Running a script or a module as `python` itself would."""

from __future__ import annotations

import builtins
import importlib.util
import os
import runpy
import sys
import zipfile
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from gradbridge.errors import UsageError


def prepare(program: Sequence[str]) -> Callable[[], object]:
    """Set up `sys.argv` and `sys.path` for "SCRIPT ..." or "-m MODULE ...", and return what runs it."""
    if not program or list(program) == ["-m"]:
        raise UsageError("Name the script to run, as in: gradbridge run train.py")
    if program[0] == "-m":
        name = program[1]
        _start_as(["-m", *program[2:]], os.getcwd())
        # Only the top level is looked up: finding a submodule would run its package before the hooks are in.
        top = name.partition(".")[0]
        if not top or importlib.util.find_spec(top) is None:
            raise UsageError(f"There is no module named {name!r}.")
        return lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)
    path = program[0]
    if os.path.isdir(path) or zipfile.is_zipfile(path):
        _start_as(program, os.path.abspath(path))
        return lambda: runpy.run_path(path, run_name="__main__")
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise UsageError(f"Cannot open the script {path!r}: {error.strerror}.") from None
    _start_as(program, os.path.dirname(os.path.realpath(path)))
    return lambda: _run_source(source, os.path.abspath(path))


def print_failure(error: BaseException) -> None:
    """Show an uncaught exception without the frames that only started the program."""
    traceback: TracebackType | None = error.__traceback__
    while traceback and traceback.tb_frame.f_globals.get("__name__", "").startswith(("gradbridge.", "runpy")):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


def _start_as(argv: Sequence[str], folder: str) -> None:
    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _run_source(source: bytes, path: str) -> None:
    # runpy would put our own __main__ back at the end, while the script's threads and exit hooks still run.
    main = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = main
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))
