"""Which caught exceptions count as faults, and so fail a test."""

import pytest

import gradbridge
from gradbridge.debug import may_raise
from gradbridge.plugin import Graph, swallowed


def refuse(error):
    raise error


@pytest.mark.parametrize(
    ("catch", "action", "is_fault"),
    [
        pytest.param(swallowed, lambda: refuse(KeyError()), True, id="a fault"),
        pytest.param(may_raise, lambda: refuse(KeyError()), False, id="the user's answer"),
        pytest.param(may_raise, lambda: Graph.add_parameter(None, "w"), True, id="a slip of ours"),
        pytest.param(may_raise, lambda: gradbridge.diagnose(None, None), False, id="a class of ours"),
    ],
)
def test_all_is_shown_and_only_faults_are_filed(catch, action, is_fault, tmp_path, monkeypatch, capsys):
    log = tmp_path / "faults.log"
    monkeypatch.setenv("GRADBRIDGE_DEBUG_FILE", str(log))
    monkeypatch.setenv("GRADBRIDGE_DEBUG", "1")
    with catch("a trial"):
        action()
    shown = capsys.readouterr().err
    assert "a trial" in shown and "Traceback" in shown
    assert (log.read_text() == shown) if is_fault else not log.exists()
