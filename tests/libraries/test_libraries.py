"""Tiny models that train through other people's code, under a real `gradbridge run`.

Each file in programs/ seeds itself, needs no download, and prints some trained numbers in full.

- Run as it is, it is healthy: exit 0, no warning, and the output of a plain run.
- `# names: head.weight encoder.*` lists parameters as its user would call them. Each pattern must match a
  parameter that the healthy run reports as ok. The line may be repeated.
- With the last argument `cut` it has a planted fault, on a line that ends in `# culprit`. `# kind: KIND` has
  one word for each finding above a note. One must name that line, and none may name another.
- `# variants: ppo sac`, if present, runs it once for each word, which is then its first argument.
  `# kind ppo: KIND` holds for one variant.
"""

from fnmatch import filter as matching
from pathlib import Path

import pytest

from tests.support import assert_healthy_script, assert_problems, header, places, run_watched

ENV = {
    "HF_HUB_OFFLINE": "1",
    "PYTENSOR_FLAGS": "cxx=,linker=vm",
    "PYTHONHASHSEED": "0",  # NumPyro's numbers depend on it, so two plain runs would differ.
    "TF_CPP_MIN_LOG_LEVEL": "3",
}

each_program = pytest.mark.parametrize(
    ("program", "arguments"),
    [
        pytest.param(path, arguments, id="-".join([path.stem, *arguments]))
        for path in sorted((Path(__file__).parent / "programs").glob("*.py"))
        for arguments in [[variant] for variant in header(path, "variants")] or [[]]
    ],
)


@each_program
def test_healthy(program, arguments, tmp_path):
    watched = assert_healthy_script(tmp_path, program, *arguments, env=ENV)
    trained = [v.name for report in watched.reports for v in report.parameters if v.status == "ok"]
    patterns = header(program, "names")
    assert patterns and all(matching(trained, pattern) for pattern in patterns), trained


@each_program
def test_planted_cut(program, arguments, tmp_path):
    watched = run_watched(tmp_path, program, *arguments, "cut", env=ENV)
    kinds = header(program, " ".join(["kind", *arguments])) or header(program, "kind")
    assert_problems(watched.problems, kinds, program)
    assert places(watched.problems), watched.stderr
    assert watched.status == 1 and "GradbridgeWarning" not in watched.stderr, watched.stderr
