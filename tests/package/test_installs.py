"""Each extra alone, from the wheel and from a git URL, in a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from python_discovery import get_interpreter

from tests.support import ROOT

FRAMEWORKS = ["torch", "jax", "tensorflow", "pytensor", "theano"]
# Unpinned, pip may fetch several gigabytes of a PyTorch build that these tests do not use.
PINS = {"torch": ["torch==2.13.0"]}


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # The wheel is built from the sdist.
    return next(folder.glob("*.whl"))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("extra", FRAMEWORKS)
def test_one_extra_alone(extra, wheel, tmp_path):
    versions = ["3.10", "3.11"] if extra == "theano" else [sys.executable]
    succeed(next(filter(None, map(get_interpreter, versions))).executable, "-m", "venv", tmp_path / "env")
    tools = tmp_path / "env/bin"
    script = shutil.copy(ROOT / f"docs/examples/train_{extra.replace('pytensor', 'theano')}.py", tmp_path)
    flags = {"THEANO_FLAGS": "cxx=,blas__ldflags=", "PYTENSOR_FLAGS": "cxx="}

    # Older versions of pip refuse a URL without a host.
    for source in (wheel.as_uri(), f"git+{ROOT.as_uri().replace('file://', 'file://localhost')}"):
        succeed(
            tools / "pip", "install", "--no-compile", f"gradbridge[{extra}] @ {source}", *PINS.get(extra, [])
        )
        done = run(tools / "gradbridge", "run", script, cwd=tmp_path, env={**os.environ, **flags})
        assert done.returncode == 1 and "final loss" in done.stdout, done.stderr
        assert "error[non_differentiable]" in done.stderr and "argmax(" in done.stderr, done.stderr

        (installed,) = (tmp_path / "env/lib").glob("python*/site-packages")
        assert [name for name in FRAMEWORKS if (installed / name).exists()] == [extra]
        ours = next(installed.glob("gradbridge-*/RECORD")).read_text().splitlines()
        assert [line for line in ours if not line.startswith(("gradbridge", "../../../bin/"))] == []
        assert len(list(installed.glob("gradbridge*/py.typed"))) == 6
        succeed(tools / "pip", "uninstall", "--yes", "gradbridge")
    shutil.rmtree(tmp_path / "env")
