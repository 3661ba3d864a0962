"""Real weights have tiny gradients, saturated heads and outliers that fresh ones lack. None may alarm.

The models are loaded by name, so the first run downloads about 1 GB.
"""

from pathlib import Path
from statistics import mean

import pytest

from tests.support import run_watched

MODELS = [
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "distilbert/distilbert-base-uncased",
    "facebook/dinov2-small",
]


@pytest.mark.parametrize("name", MODELS)
def test_fine_tuning_raises_no_warning(name, tmp_path):
    watched = run_watched(tmp_path, Path(__file__).with_name("fine_tune.py"), name)
    assert watched.status == 0 and not watched.problems, watched.stderr
    assert "warning[" not in watched.stderr and "GradbridgeWarning" not in watched.stderr, watched.stderr

    losses = [float(line) for line in watched.stdout.splitlines()]
    assert len(losses) == 100 and mean(losses[-20:]) < 0.7 * mean(losses[:20]), losses
    (report,) = watched.reports
    assert mean(verdict.status == "ok" for verdict in report.parameters) > 0.9, report
