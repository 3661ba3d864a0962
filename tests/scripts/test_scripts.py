"""Small training scripts with a known answer, each run under a watch in this process.

A script lies in the folder of its backend, and is skipped where that framework is not installed.

- `healthy_*.py` must be ok, with no `GradbridgeWarning`, and print what it prints alone.
- Any other has lines that end in `# culprit`. A finding above a note must name one of them, and the run must
  not be ok. The script may raise.
- `# options: --eager --allow KIND` gives options of `gradbridge run`.

Scripts share the process, so each seeds itself and leaves the framework's global settings as they were.
"""

import argparse
import importlib.util
import runpy
import sys
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

import gradbridge
from tests.support import assert_valid_json, culprits, header, places, problems

FRAMEWORKS = {"torch": "torch", "jax": "jax", "tensorflow": "tensorflow", "theano": "pytensor"}


def scripts(healthy):
    for path in sorted(Path(__file__).parent.glob("*/*.py")):
        if path.name.startswith("healthy_") == healthy:
            framework = FRAMEWORKS[path.parent.name]
            skip = pytest.mark.skipif(not importlib.util.find_spec(framework), reason=f"needs {framework}")
            yield pytest.param(path, id=f"{path.parent.name}/{path.stem}", marks=skip)


def watch_arguments(script):
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int)
    for switch in ("--eager", "--stop"):
        parser.add_argument(switch, action="store_true")
    for repeatable in ("--allow", "--ignore", "--source"):
        parser.add_argument(repeatable, action="append")
    return vars(parser.parse_args(header(script, "options")))


def run(script):
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as request:
        assert not request.code


def watch(script, *, may_raise):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gradbridge.GradbridgeWarning)
        errors = suppress(Exception) if may_raise else nullcontext()
        with gradbridge.watch(**watch_arguments(script)) as watcher, errors:
            run(script)
    assert [str(each.message) for each in caught if each.category is gradbridge.GradbridgeWarning] == []
    for report in watcher.reports:
        assert_valid_json(report)
    return watcher, [finding for report in watcher.reports for finding in problems(report)]


@pytest.fixture(autouse=True)
def as_a_program(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])


@pytest.mark.parametrize("script", list(scripts(healthy=True)))
def test_healthy(script, capsys):
    # Watched first, or the plain run would leave it warm caches that a user's run does not have.
    watcher, found = watch(script, may_raise=False)
    watched = capsys.readouterr()
    assert watcher.ok and not found, watched.err
    run(script)
    assert watched.out == capsys.readouterr().out


@pytest.mark.parametrize("script", list(scripts(healthy=False)))
def test_faulty(script):
    watcher, found = watch(script, may_raise=True)
    assert places(found) & culprits(script)
    assert not watcher.ok
