"""Reading saved reports, with a message that names the cause when that fails."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any, get_args

from gradbridge.errors import ReportFormatError
from gradbridge.evidence.location import Location
from gradbridge.evidence.measurements import Gradient
from gradbridge.evidence.vocabulary import TOTAL, Form, Severity, Status
from gradbridge.report import Finding, Report, Step, Verdict
from gradbridge.saved.encoding import SCHEMA_VERSION

_REQUIRED = object()
_TYPE_NAMES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}
_UNFINISHED_TOKEN = re.compile(r"[-+.\w]*\s*")


def decode_single(text: str | bytes) -> Report:
    reports = decode(text)
    if len(reports) != 1:
        raise ReportFormatError(
            f"This is a saved run with {len(reports)} reports. Use gradbridge.load_reports."
        )
    return reports[0]


def decode(text: str | bytes) -> list[Report]:
    """Read one report, or the reports of a run. Bytes may be UTF-8, UTF-16 or UTF-32."""
    data = _parse(text)
    if not isinstance(data, dict) or "schema" not in data or not data.keys() & {"reports", "parameters"}:
        if isinstance(data, dict) and type(data.get("schema")) is int:
            _check_version(_Field(data, ""))
        raise ReportFormatError("This is JSON, but not a gradbridge report.")
    root = _Field(data, "")
    _check_version(root)
    try:
        return (
            [_report(entry) for entry in root["reports"].members()] if "reports" in data else [_report(root)]
        )
    except RecursionError:
        raise ReportFormatError("The report is damaged: it is nested too deeply.") from None


def _parse(text: str | bytes) -> Any:
    if not isinstance(text, (str, bytes)):
        raise ReportFormatError(f"Expected the text of a report, got a {type(text).__name__}.")
    if isinstance(text, bytes):
        encoding = json.detect_encoding(text)
        try:
            text = text.decode(encoding)
        except UnicodeDecodeError as error:
            if "end of data" in error.reason or "truncated" in error.reason:
                raise ReportFormatError("The report is truncated: it ends inside a character.") from None
            raise ReportFormatError(f"This is not a gradbridge report: it is not {encoding} text.") from None
    text = text.lstrip("\ufeff").rstrip()
    if not text:
        raise ReportFormatError("The report is empty.")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.lstrip().startswith("{"):
            raise ReportFormatError("This is not a gradbridge report: it is not JSON.") from None
        unfinished = "Unterminated" in error.msg or _UNFINISHED_TOKEN.fullmatch(text, error.pos)
        if unfinished and error.msg != "Extra data":
            raise ReportFormatError(
                f"The report is truncated: it breaks off in line {error.lineno}."
            ) from None
        raise ReportFormatError(f"The report is not valid JSON: {error}.") from None
    except (RecursionError, ValueError) as error:
        raise ReportFormatError(f"This is not a gradbridge report: {error}.") from None


class _Field:
    """A piece of the JSON data that knows its place, for error messages."""

    def __init__(self, value: Any, path: str) -> None:
        self.value, self.path = value, path

    def __getitem__(self, key: str) -> _Field:
        return _Field(self.read(dict).get(key), f"{self.path}.{key}".lstrip("."))

    def read(self, kind: type, default: Any = _REQUIRED) -> Any:
        if self.value is None and default is not _REQUIRED:
            return default
        if type(self.value) is not kind:
            raise self._wrong(_TYPE_NAMES[kind])
        return self.value

    def members(self, default: Any = _REQUIRED) -> list[_Field]:
        return [
            _Field(value, f"{self.path}[{index}]") for index, value in enumerate(self.read(list, default))
        ]

    def entries(self) -> dict[str, _Field]:
        """The members of an object, with the total first even if a tool has sorted the keys."""
        return {key: self[key] for key in sorted(self.read(dict, {}), key=lambda key: key != TOTAL)}

    def number(self) -> float:
        if type(self.value) in (int, float) or self.value in ("NaN", "Infinity", "-Infinity", "Inf", "-Inf"):
            try:
                return float(self.value)
            except OverflowError:
                pass
        raise self._wrong("a number")

    def one_of(self, choices: Collection[str]) -> Any:
        if self.read(str) not in choices:
            raise self._wrong(f"one of {', '.join(choices)}")
        return self.value

    def _wrong(self, expected: str) -> ReportFormatError:
        found = "missing" if self.value is None else f"{self.value!r:.40}"
        return ReportFormatError(f"The report is damaged: {self.path} should be {expected}, but is {found}.")


def _check_version(data: _Field) -> None:
    version = data["schema"].read(int)
    if version > SCHEMA_VERSION:
        raise ReportFormatError(
            f"The report has schema {version}, which is newer than this gradbridge reads ({SCHEMA_VERSION}). "
            "Upgrade gradbridge."
        )
    if version < 1:
        raise ReportFormatError(f"This is not a gradbridge report: there is no schema {version}.")


def _report(data: _Field) -> Report:
    _check_version(data)
    return Report(
        backend=data["backend"].read(str),
        framework_version=data["framework_version"].read(str),
        parameters=tuple(map(_verdict, data["parameters"].members())),
        findings=tuple(map(_finding, data["findings"].members())),
        loss={term: value.number() for term, value in data["loss"].entries().items()},
        connectivity={
            term: {name: status.one_of(get_args(Status)) for name, status in row.entries().items()}
            for term, row in data["connectivity"].entries().items()
        },
        structural=data["structural"].read(bool, False),
        caveats=tuple(caveat.read(str) for caveat in data["caveats"].members([])),
    )


def _location(data: _Field) -> Location | None:
    if data.value is None:
        return None
    return Location(
        file=data["file"].read(str),
        line=data["line"].read(int),
        function=data["function"].read(str, None),
        library=_location(data["library"]),
        module=data["module"].read(str, None),
        source=data["source"].read(str, None),
    )


def _gradient(data: _Field) -> Gradient | None:
    if data.value is None:
        return None
    form = data["form"].one_of(get_args(Form))
    return Gradient(data["norm"].number(), form, data["duplicate_indices"].read(bool, False))


def _verdict(data: _Field) -> Verdict:
    return Verdict(
        name=data["name"].read(str),
        shape=tuple(size.read(int, None) for size in data["shape"].members()),
        dtype=data["dtype"].read(str),
        status=data["status"].one_of(get_args(Status)),
        cause=data["cause"].read(str, None),
        op=data["op"].read(str, None),
        location=_location(data["location"]),
        gradient=_gradient(data["gradient"]),
    )


def _step(data: _Field) -> Step:
    return Step(data["op"].read(str), _location(data["location"]), data["cause"].read(str, None))


def _finding(data: _Field) -> Finding:
    return Finding(
        kind=data["kind"].read(str),
        severity=data["severity"].one_of(get_args(Severity)),
        message=data["message"].read(str),
        hint=data["hint"].read(str, ""),
        location=_location(data["location"]),
        parameters=tuple(name.read(str) for name in data["parameters"].members()),
        detail=data["detail"].read(str, ""),
        op=data["op"].read(str, None),
        likely=data["likely"].read(bool, False),
        related=tuple(map(_step, data["related"].members([]))),
        path=tuple(map(_step, data["path"].members([]))),
    )
