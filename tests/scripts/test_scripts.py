"""Training scripts with a known answer, under `gradbridge run`. The expectations are model-labelled.

A script lies in the folder of its backend, and is skipped where a library that it imports is not installed.

- `healthy_*.py` must exit with 0, get no finding above a note, and print what it prints unwatched.
- `check_*.py` is run as it is, and must exit with 0.
- Any other has lines that end in `# culprit`. A finding above a note must name one of them, and the exit
  status must not be 0. The script may raise.

Comment lines of their own say more:

- `# options: --eager --allow KIND` gives options of `gradbridge run`.
- `# step: N` means that a finding has this step. It names the line at once, or else under `--trace-at N`,
  and names no other line in the meantime.
- `# kind: KIND` means that the problems are of exactly these kinds.
- `# process: own` starts a new Python, which costs seconds. It is for a script that sets the environment
  before an import, changes a global setting for good, or leaves threads running. All others share the test's
  process, so each must seed itself.
"""

import ast
import gc
import importlib.util
import sys
import warnings
from pathlib import Path

import pytest

import gradbridge
from gradbridge import cli
from gradbridge.cli import program
from tests.support import WatchedRun, assert_valid_json, culprits, header, places, python

FRAMEWORKS = {"torch": "torch", "jax": "jax", "tensorflow": "tensorflow", "theano": "pytensor"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def scripts(sort):
    for path in sorted(Path(__file__).parent.glob("*/*.py")):
        prefix = path.name.partition("_")[0]
        if sort == (prefix if prefix in ("healthy", "check") else "faulty"):
            needed = {FRAMEWORKS[path.parent.name], *imports_of(path)}
            missing = sorted(name for name in needed if not importlib.util.find_spec(name))
            skip = pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
            yield pytest.param(path, id=f"{path.parent.name}/{path.stem}", marks=skip)


class Runner:
    """Runs one script. Each run gives the exit status, the output and the error output."""

    def __init__(self, script, capture):
        self.script, self.capture = script, capture
        self.has_own_process = header(script, "process") == ["own"]

    def plainly(self):
        if self.has_own_process:
            return self._in_new_process(self.script)
        return self._in_this_process(lambda: program.prepare([str(self.script)])())

    def watched(self, *options):
        command = [
            "run",
            "--json",
            "report.json",
            *header(self.script, "options"),
            *options,
            str(self.script),
        ]
        if self.has_own_process:
            status, stdout, stderr = self._in_new_process("-m", "gradbridge", *command)
        else:
            status, stdout, stderr = self._in_this_process(lambda: sys.exit(cli.main(command)))
        assert "GradbridgeWarning" not in stderr and Path("report.json").exists(), stderr
        reports = gradbridge.load_reports("report.json")
        for report in reports:
            assert_valid_json(report)
        return WatchedRun(status, stdout, stderr, reports)

    def _in_new_process(self, *arguments):
        done = python(*arguments, env={"PYTHONWARNINGS": "default"})
        return done.returncode, done.stdout, done.stderr

    def _in_this_process(self, start):
        # A test runs its script twice, and the second run must not meet the models of the first.
        gc.collect()
        gc.freeze()
        status = 0
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", gradbridge.GradbridgeWarning)
            patch.setitem(sys.modules, "__main__", sys.modules["__main__"])
            patch.setattr(sys, "argv", list(sys.argv))
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(program, "wait_for_threads", lambda earlier: None)  # It would shut down our pools.
            try:
                start()
            except SystemExit as request:
                status = request.code or 0
        stdout, stderr = self.capture.readouterr()
        return (
            status,
            stdout,
            stderr + "".join(f"{each.category.__name__}: {each.message}\n" for each in caught),
        )


@pytest.fixture
def run(script, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Runner(script, capfd)


@pytest.mark.parametrize("script", list(scripts("healthy")))
def test_healthy(script, run):
    # Watched first, or the plain run would leave it warm caches that a user's run does not have.
    watched = run.watched()
    assert watched.status == 0 and not watched.problems, watched.stderr
    status, alone, stderr = run.plainly()
    assert status == 0, stderr
    is_cut_short = "--stop" in header(script, "options")
    assert watched.stdout == (alone[: len(watched.stdout)] if is_cut_short else alone)


@pytest.mark.parametrize("script", list(scripts("faulty")))
def test_faulty(script, run):
    watched = run.watched()
    for step in header(script, "step"):
        dated = [finding for finding in watched.problems if finding.step == int(step)]
        assert dated, watched.stderr
        if not places(watched.problems) & culprits(script):
            assert not places(dated), f"An innocent line is named:\n{watched.stderr}"
            watched = run.watched("--trace-at", step)
    assert watched.status != 0 and places(watched.problems) & culprits(script), watched.stderr
    if kinds := header(script, "kind"):
        assert {finding.kind for finding in watched.problems} == set(kinds), watched.stderr


@pytest.mark.parametrize("script", list(scripts("check")))
def test_check(script, run):
    status, stdout, stderr = run.plainly()
    assert status == 0, stdout + stderr
