"""Unmodified scripts under `gradbridge run`."""

from pathlib import Path

import pytest

from tests.support import assert_faulty_script, assert_healthy_script, in_this_process, python

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "scripts"
ENV = {"KERAS_BACKEND": "torch", "HF_HUB_OFFLINE": "1"}


def start(script):
    """Keras chooses its engine once, and the compiler and the trainers leave global settings behind."""
    return in_this_process if script in ("plain_loop", "gan") else python


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("plain_loop", "head.bias"),
        ("gan", "generator.0.weight"),
        ("lightning_fit", "scale"),
        ("transformers_trainer", "bert.pooler.dense.bias"),
        ("keras_fit", "dense/kernel"),
        ("compiled", "0.weight"),
        ("compiled step", "0.weight"),
    ],
)
def test_healthy(tmp_path, script, name):
    script, *arguments = script.split()
    (report,) = assert_healthy_script(
        tmp_path, SCRIPTS / f"{script}.py", *arguments, env=ENV, start=start(script)
    ).reports
    assert report[name].status == "ok"


@pytest.mark.parametrize(
    ("script", "argument", "kind"),
    [
        ("gan", "faulty", "stop_gradient"),
        ("lightning_fit", "faulty", "non_differentiable"),
        ("transformers_trainer", "faulty", "not_recorded"),
        ("keras_fit", "faulty", "stop_gradient"),
    ],
)
def test_faulty(tmp_path, script, argument, kind):
    assert_faulty_script(tmp_path, SCRIPTS / f"{script}.py", kind, argument, env=ENV, start=start(script))


def test_diagnosis_comes_with_the_original_error(tmp_path):
    watched = assert_faulty_script(
        tmp_path, SCRIPTS / "plain_loop.py", "non_differentiable", "faulty", start=in_this_process
    )
    assert "RuntimeError: element 0 of tensors does not require grad" in watched.stderr


def test_keras_models():
    done = python(SCRIPTS / "keras_checks.py", env=ENV)
    assert done.stdout == "passed\n", done.stderr
