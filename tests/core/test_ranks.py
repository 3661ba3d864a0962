import math

import gradbridge
from gradbridge.analysis.excuses import Excuses
from gradbridge.analysis.ranks import merge_ranks
from tests.core.sketches import healthy, summary, with_cut


def merged(*sketches, ignore=()):
    return merge_ranks(
        [gradbridge.Report.from_json(s.report().to_json()) for s in sketches], {}, Excuses(tuple(ignore))
    )


def test_a_mismatch_says_which_ranks_lack_what_and_why():
    report = merged(healthy("a", "b"), with_cut(["a"], ["b"]), with_cut(["a"], ["b"]))
    assert summary(report) == [("error", "rank_mismatch", 3, ("a",))]
    assert "ranks 1, 2: blocked/stop_gradient" in report.findings[0].message
    assert merged(healthy("a", "b"), with_cut(["a"], ["b"]), ignore=["a"]).ok


def test_a_fault_on_every_rank_is_told_once():
    assert summary(merged(with_cut(["a"], ["b"]), with_cut(["a"], ["b"]))) == [
        ("error", "stop_gradient", 3, ("a",))
    ]


def test_one_ranks_nan_counts_and_one_ranks_zero_does_not():
    report = merged(
        healthy("a", "b").measures(1.0, a=0.0, b=math.nan), healthy("a", "b").measures(3.0, a=1.0, b=1.0)
    )
    assert [verdict.status for verdict in report.parameters] == ["ok", "nonfinite"]
    assert [finding.parameters for finding in report.findings] == [("b",)] and report.loss == {"total": 2.0}
