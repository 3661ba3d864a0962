"""Unchanged scripts under `gradbridge run`."""

from pathlib import Path

import pytest

from tests.backends.tensorflow.helpers import IS_KERAS_3
from tests.support import assert_faulty_script, assert_healthy_script, in_this_process, python, run_watched

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "scripts"
PROGRAMS = {
    "compiled_loop": (["custom_loop.py"], "not_recorded"),
    "eager_loop": (["custom_loop.py", "--eager"], "not_recorded"),
    "keras_fit": (["keras_fit.py"], "non_differentiable"),
    "session": (["session.py"], "non_differentiable"),
    "gan": (["gan.py"], "stop_gradient"),
}


def start(name):
    """A session's script switches eager execution off for good."""
    return python if name == "session" else in_this_process


@pytest.mark.parametrize("name", PROGRAMS)
def test_healthy(name, tmp_path):
    (script, *flags), _ = PROGRAMS[name]
    (report,) = assert_healthy_script(tmp_path, SCRIPTS / script, *flags, start=start(name)).reports
    if name == "keras_fit" and not IS_KERAS_3:  # Its step reads an iterator, so it cannot be replayed.
        assert report.structural and "--eager" in report.caveats[0], report
    else:
        assert all(verdict.gradient.norm > 0 for verdict in report.parameters), report


@pytest.mark.parametrize("name", PROGRAMS)
def test_faulty(name, tmp_path):
    (script, *flags), kind = PROGRAMS[name]
    watched = assert_faulty_script(tmp_path, SCRIPTS / script, kind, *flags, "--faulty", start=start(name))
    if name != "keras_fit":
        assert "the diagnosis of this ValueError" in watched.stderr
        assert "No gradients provided" in watched.stderr


def test_stop_ends_a_compiled_loop(tmp_path):
    watched = run_watched(
        tmp_path, SCRIPTS / "custom_loop.py", options=["--steps", "3", "--stop"], start=in_this_process
    )
    assert watched.status == 0 and [line.split()[0] for line in watched.stdout.splitlines()] == ["0", "1"]
