"""Keeping a check or a sink that raises from stopping the others, which pluggy would let it do."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import pluggy

from gradbridge.contract.hookspecs import Explanation
from gradbridge.debug import log_fallback
from gradbridge.errors import GradbridgeWarning, UsageError, describe_error
from gradbridge.evidence.vocabulary import Severity
from gradbridge.report import Finding


def _findings(result: Any) -> list[Finding]:
    findings = list(result or ())
    for finding in findings:
        if not isinstance(finding, Finding) or finding.severity not in get_args(Severity):
            raise UsageError(f"expected a Finding whose severity is error, warning or note, got {finding!r}")
    return [replace(finding, parameters=tuple(finding.parameters)) for finding in findings]


def _explanations(result: Any) -> dict[str, Explanation]:
    return {str(kind): Explanation(*entry._asdict().values()) for kind, entry in (result or {}).items()}


_CHECKED_RESULT: dict[str, Callable[[Any], Any]] = {
    "gradbridge_check": _findings,
    "gradbridge_kinds": _explanations,
    "gradbridge_step": lambda _: None,
    "gradbridge_report": lambda _: None,
}


def contain_failures(manager: pluggy.PluginManager, plugin: object) -> None:
    for hook in _CHECKED_RESULT:
        for implementation in getattr(manager.hook, hook).get_hookimpls():
            if implementation.plugin is plugin:
                implementation.function = _contained(hook, implementation)


def _contained(hook: str, implementation: Any) -> Callable[..., Any]:
    function, checked = implementation.function, _CHECKED_RESULT[hook]

    @contextmanager
    def warning_on_failure() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log_fallback(f"a plugin's {hook} is left out")
            message = f"The plugin {implementation.plugin_name!r} failed in {hook}: {describe_error(error)}"
            warnings.warn(message, GradbridgeWarning, stacklevel=2)

    def call(*arguments: Any) -> Any:
        with warning_on_failure():
            return checked(function(*arguments))
        return None

    def wrap(*arguments: Any) -> Generator[None, Any, Any]:
        entered = None
        with warning_on_failure():
            wrapper = function(*arguments)
            next(wrapper)
            entered = wrapper
        results = yield
        if entered is not None:
            with warning_on_failure():
                try:
                    entered.send(results)
                except StopIteration as stop:
                    return [checked(result) for result in stop.value or ()]
        return results

    return wrap if implementation.wrapper or implementation.hookwrapper else call
