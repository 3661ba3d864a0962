"""Where in the user's code a variable was made."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from gradbridge.plugin import Location, log_fallback
from gradbridge_theano.internals import Body, Library, trace_of
from gradbridge_theano.stacks import LocatedStack, locate
from gradbridge_theano.tracing.operations import name_of

_MAX_STACKS = 8
NO_INNER_LINES = (
    "This PyTensor keeps no source lines inside a scan or an OpFromGraph, so a place there is that of the "
    "only call with the operation's name, or else of the whole. Pass the loss as a function for exact lines."
)


class Places:
    """Locates the variables of the outermost graph, or of one body."""

    def __init__(self, library: Library, around: Location | None = None, body: Body | None = None) -> None:
        self._library, self._around = library, around
        originals = body.originals if body else None
        self._traces = None if originals is None else {new: trace_of(old) for new, old in originals.items()}

    @property
    def are_lost(self) -> bool:
        return self._traces is not None and not any(self._traces.values())

    def inside(self, output: Any, body: Body) -> Places:
        """The places in the body of the op that computes `output`."""
        return Places(self._library, self.of(output), body)

    def of(self, variable: Any) -> Location | None:
        stacks = trace_of(variable) if self._traces is None else self._traces.get(variable)
        if stacks:
            # A rewrite, such as PyMC applies to a model, has its own stack before those that it replaces.
            found = filter(None, (self._on_stack(stack, variable) for stack in stacks[:_MAX_STACKS]))
            return min(found, key=lambda location: location.library is not None, default=self._around)
        if self._traces is not None and variable.owner is not None:
            return self._calls_in_step.get(name_of(variable.owner.op, variable), self._around)
        return self._around

    def _on_stack(self, stack: Sequence[Any], variable: Any) -> Location | None:
        if isinstance(stack, LocatedStack):
            return stack.location_of(variable)
        return locate(self._library.locator, (frame[:3] for frame in reversed(stack)))

    @cached_property
    def _calls_in_step(self) -> Mapping[str, Location]:
        """The names that are called on just one line of the function that was passed to scan."""
        step = self._around and _step_function(self._around)
        if not self._around or not step:
            return {}
        lines: dict[str, set[int]] = {}
        for call in _calls(step):
            name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
            lines.setdefault(name, set()).add(call.lineno)
        function = getattr(step, "name", "<lambda>")
        file = self._around.file
        return {
            name: Location(file, min(found), function) for name, found in lines.items() if len(found) == 1
        }


def _calls(tree: ast.AST) -> Iterator[ast.Call]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Call))


def _step_function(scan: Location) -> ast.AST | None:
    try:
        tree = ast.parse("".join(linecache.getlines(scan.file)))
    except (SyntaxError, ValueError):
        log_fallback("a place inside a scan is that of the whole")
        return None
    for call in _calls(tree):
        if call.lineno == scan.line and ast.unparse(call.func).endswith("scan"):
            step = next(iter([*call.args, *(word.value for word in call.keywords if word.arg == "fn")]), None)
            if not isinstance(step, ast.Name):
                return step if isinstance(step, ast.Lambda) else None
            functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
            earlier = [node for node in functions if node.name == step.id and node.lineno < scan.line]
            return max(earlier, key=lambda node: node.lineno, default=None)
    return None
