"""Helpers that the tests of several backends share."""

import json
import os
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jsonschema

import gradbridge

ROOT = Path(__file__).parents[1]
SCHEMA = jsonschema.Draft202012Validator(json.loads((files("gradbridge.saved") / "schema.json").read_text()))


def assert_valid_json(report):
    """The report follows the published schema, and comes back whole."""
    text = report.to_json()
    SCHEMA.validate(json.loads(text))
    assert gradbridge.Report.from_json(text).to_json() == text


def blamed(subject):
    """The text of the line that a verdict or a finding names."""
    assert subject.location is not None, subject
    return subject.location.source


def problems(report):
    return [finding for finding in report.findings if finding.severity != "note"]


def python(*arguments, env=None, timeout=300, **options):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=timeout, **options
    )


class WatchedRun(NamedTuple):
    status: int
    stdout: str
    stderr: str
    reports: list

    @property
    def problems(self):
        return [finding for report in self.reports for finding in problems(report)]


def run_watched(folder, script, *arguments, options=(), env=None):
    """Run a script under `gradbridge run`, with its JSON saved in `folder`."""
    saved = Path(folder) / "report.json"
    done = python(
        "-m", "gradbridge", "run", "--json", saved, *options, script, *arguments, env=env, cwd=folder
    )
    assert saved.exists(), done.stderr
    SCHEMA.validate(json.loads(saved.read_text()))
    return WatchedRun(done.returncode, done.stdout, done.stderr, gradbridge.load_reports(saved))


def assert_healthy_script(folder, script, *arguments, env=None):
    """Watched, it exits 0 and prints what it prints alone. Scripts print their numbers in full."""
    alone = python(script, *arguments, env=env, cwd=folder)
    watched = run_watched(folder, script, *arguments, env=env)
    assert (alone.returncode, watched.status) == (0, 0), alone.stderr + watched.stderr
    assert watched.stdout == alone.stdout != ""
    assert watched.reports and "GradbridgeWarning" not in watched.stderr, watched.stderr
    assert "error[" not in watched.stderr and "warning[" not in watched.stderr, watched.stderr
    return watched


def assert_faulty_script(folder, script, kind, *arguments, env=None):
    """Watched, it has one problem, on a line that ends with `# culprit`, told at most once before the end."""
    watched = run_watched(folder, script, *arguments, env=env)
    assert watched.status == 1, watched.stderr
    assert [finding.kind for finding in watched.problems] == [kind], watched.stderr
    assert blamed(watched.problems[0]).endswith("# culprit"), watched.stderr
    during, _, closing = watched.stderr.partition("gradbridge, at the end of the run")
    assert during.count(f"[{kind}]") <= closing.count(f"[{kind}]") == 1, watched.stderr
    return watched


def header(script, key):
    """The words of a script's `# key: ...` lines."""
    lines = re.findall(rf"^# {key}: (.+)$", script.read_text(), re.MULTILINE)
    return [word for line in lines for word in line.split()]


def culprits(script):
    """The file and line of each of a script's `# culprit` marks."""
    lines = enumerate(script.read_text().splitlines(), 1)
    return {(str(script), number) for number, text in lines if text.endswith("# culprit")}


def places(findings):
    return {finding.location[:2] for finding in findings if finding.location}
