"""Tests that need a process of their own."""

from pathlib import Path

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "env"),
    [("on_keras", {"KERAS_BACKEND": "jax"}), ("on_four_devices", {"JAX_NUM_CPU_DEVICES": "4"})],
)
def test_in_a_new_process(name, env):
    path = Path(__file__).parent / "isolated" / f"{name}.py"
    env = {**env, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # Nearly all of the time goes into compiling.
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", path, env=env, cwd=ROOT, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
