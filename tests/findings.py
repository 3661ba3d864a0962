"""Which findings differ between two commits. Start it with `scripts/findings`.

Today's tests run on the source of each commit, with this module as a pytest plugin that saves the findings
of each test. Whether a test passes does not matter here.
"""

import argparse
import difflib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import gradbridge

ROOT = Path(__file__).parents[1]
SOURCE = ["gradbridge", "backends"]


def pytest_addoption(parser):
    parser.addoption("--findings", type=Path, help="the folder in which each test's findings are saved")


class Sink(list):
    @gradbridge.hookimpl
    def gradbridge_report(self, report):
        self.append(report)

    __hash__, __eq__ = object.__hash__, object.__eq__


@pytest.fixture(autouse=True)
def save_findings(request, tmp_path):
    reports = Sink()
    gradbridge.register(reports, "findings")
    yield
    gradbridge.unregister(reports)
    saved = tmp_path / "report.json"  # By a script that had a process of its own.
    reports = reports or (gradbridge.load_reports(saved) if saved.exists() else [])
    lines = [line for report in reports for line in sorted(map(describe, report.findings))]
    with open(request.config.getoption("findings") / f"{os.getpid()}.txt", "a", encoding="utf-8") as file:
        file.writelines(f"{request.node.nodeid}\t{line}\n" for line in lines)


def describe(finding):
    """Without the wording, which may change."""
    place = f"{Path(finding.location.file).name}:{finding.location.line}" if finding.location else "no line"
    names = " ".join(sorted(finding.parameters))
    names = re.sub(r"_\d+/", "/", names)  # Keras numbers its layers through all the tests of a process.
    return f"{finding.severity}[{finding.kind}] {place}, step {finding.step}, {names:.80}"


def collect(commit, folder, selection):
    """Run the tests on that commit's source, or on the working tree's if it is None."""
    tree, found = folder / "tree", folder / "found"
    for name in ["tests", "docs", *([] if commit else SOURCE)]:
        shutil.copytree(ROOT / name, tree / name)
    shutil.copy(ROOT / "pyproject.toml", tree)
    if commit:
        subprocess.run(["git", "archive", "-o", folder / "source.tar", commit, *SOURCE], cwd=ROOT, check=True)
        shutil.unpack_archive(folder / "source.tar", tree)
    found.mkdir()
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-n2", "-p", __spec__.name]
    paths = os.pathsep.join([str(tree), str(tree / "backends")])
    done = subprocess.run(
        [*command, f"--findings={found}", *selection],
        cwd=tree,
        env={**os.environ, "PYTHONPATH": paths},
        stdout=sys.stderr,
    )
    if done.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(f"The tests could not be run on {commit or 'the working tree'}.")
    return load(found)


def load(folder):
    """The findings of each test."""
    findings = {}
    for path in folder.iterdir():
        for line in path.read_text(encoding="utf-8").splitlines():
            test, _, finding = line.partition("\t")
            findings.setdefault(test, []).append(finding)
    return findings


def differences(old, new):
    for test in sorted(old.keys() | new.keys()):
        changes = [line for line in difflib.ndiff(old.get(test, []), new.get(test, [])) if line[0] in "+-"]
        if changes:
            yield "\n  ".join([test, *changes])


def main():
    parser = argparse.ArgumentParser(prog="scripts/findings", description=__doc__.partition("\n")[0])
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another commit (default: the working tree)")
    parser.add_argument("--tests", nargs="+", default=["tests/scripts", "tests/libraries"], metavar="PATH")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        old, new = (collect(getattr(given, n), Path(folder, n), given.tests) for n in ("old", "new"))
    changed = list(differences(old, new))
    print(*changed, f"The findings differ in {len(changed)} of the tests.", sep="\n")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
