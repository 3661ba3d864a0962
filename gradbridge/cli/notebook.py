"""`%%gradbridge`: watching one cell of a notebook, with the page beneath it."""

from __future__ import annotations

import ast
import importlib
import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from gradbridge.cli import command_line
from gradbridge.evidence.location import cell_of, magic_cells
from gradbridge.render.html import fragment
from gradbridge.report import Report
from gradbridge.watching.options import Options
from gradbridge.watching.watcher import Watcher

_QUOTED = re.compile(r"""^(--[\w-]+=)?(['"])(.*)\2$""")


def install(shell: Any) -> None:
    def show(reports: Sequence[Report]) -> None:
        plain = "\n\n".join(map(str, reports))
        shell.display_pub.publish({"text/html": fragment(reports), "text/plain": plain})

    def gradbridge(line: str, cell: str) -> Any:
        """Run this cell under a watch, and show the report beneath it.

        It takes the options of `gradbridge run`, except --json and --html.
        """
        __tracebackhide__ = True
        watcher = Watcher(_options(line), show=show)
        statements, last = _compiled(shell, cell)
        with watcher:
            exec(statements, shell.user_global_ns, shell.user_ns)
            return eval(last, shell.user_global_ns, shell.user_ns) if last else None
        return None  # --stop has ended the cell.

    shell.register_magic_function(gradbridge, "cell")


def _options(line: str) -> Options:
    refusal = importlib.import_module("IPython.core.error").UsageError  # It is shown without a traceback.
    split = importlib.import_module("IPython.utils.process").arg_split
    try:
        # IPython keeps the backslashes of a Windows path, and with them the quotes around a value.
        words = [_QUOTED.sub(r"\1\3", word) for word in split(line)]
        options = vars(command_line().parse_args(["run", *words]))
        if options.pop("script") or options.pop("is_module"):
            raise refusal("%%gradbridge runs the cell beneath it, and takes only options.")
        if options.pop("json_file") or options.pop("html_file"):
            raise refusal("%%gradbridge saves no files. Use gradbridge.watch(), and save its reports.")
        options["command"] = None
        return Options.checked(**options)
    except SystemExit:  # argparse has printed the reason.
        raise refusal("%%gradbridge takes the options of `gradbridge run`.") from None
    except ValueError as error:
        raise refusal(str(error)) from None


def _compiled(shell: Any, cell: str) -> tuple[Any, Any]:
    """The cell's statements, and the expression that ends it if one does."""
    numbers = (cell_of(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    source = shell.transform_cell(f"pass\n{cell}")  # The editor counts the magic as line 1.
    number = next(filter(None, numbers), 0)
    file = shell.compile.cache(source, number)
    magic_cells[file] = number
    module = shell.compile.ast_parse(source, file)
    last = None
    if isinstance(module.body[-1], ast.Expr) and not source.rstrip().endswith(";"):
        last = shell.compile(ast.Expression(module.body.pop().value), file, "eval")
    return shell.compile(module, file, "exec"), last
