"""Checks a report against what a case file says about itself. The format is in README.md."""

import re
import runpy
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import gradbridge
from tests.support import assert_valid_json, problems

FOLDER = Path(__file__).parent


def cases_in(framework):
    """Parametrises a test's `path` with every case of one framework."""
    paths = sorted((FOLDER / framework).glob("*.py"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=[path.stem for path in paths])


def check_case(path):
    module = runpy.run_path(str(path))
    expected, case = module["EXPECT"], module["build"]()
    report = gradbridge.diagnose(case["loss"], case["params"], *case["args"], feed=case.get("feed"))
    lines = dict(enumerate(path.read_text().splitlines(), 1))
    culprits = {
        number: mark[1] for number, text in lines.items() if (mark := re.search(r"# culprit: (\S+)", text))
    }
    dead_lines = {(str(path), number) for number, text in lines.items() if text.endswith("# dead term")}

    is_healthy = path.name.startswith("healthy_")
    matched = set()
    for verdict in report.parameters:
        pattern = next(pattern for pattern in expected if fnmatchcase(verdict.name, pattern))
        matched.add(pattern)
        status, _, causes = expected[pattern].partition("/")
        assert verdict.status == status, report
        assert not causes or verdict.cause in causes.split("|"), report
        places = {
            (str(path), number) for number, names in culprits.items() if fnmatchcase(verdict.name, names)
        }
        if status in ("ok", "frozen"):
            continue
        if places:
            assert verdict.location and verdict.location[:2] in places, report
        else:
            assert is_healthy or verdict.cause == "never_read", f"{verdict.name} has no culprit line"
    assert matched == set(expected)

    dead = {finding.location[:2] for finding in report.findings if finding.kind == "dead_term"}
    assert dead == dead_lines, report
    kinds = {verdict.cause for verdict in report.parameters} | {"dead_term"}
    assert {finding.kind for finding in problems(report)} <= kinds, report
    if is_healthy:
        assert report.ok, report
    elif dead_lines or any(not value.startswith(("ok", "frozen")) for value in expected.values()):
        assert not report.ok, report
    assert_valid_json(report)
    return report
