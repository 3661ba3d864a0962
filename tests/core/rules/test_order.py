"""The list of rules: which finding explains which, and that no rule is left out of it."""

import pkgutil
from math import nan
from pathlib import Path

from gradbridge.analysis.excuses import Excuses
from gradbridge.analysis.findings import FindingWriter
from gradbridge.plugin import Handling
from gradbridge.watching import rules
from gradbridge.watching.judging import judge
from tests.core.rules.runs import CUT, HOLDS_BOTH, Steps, history_of, table
from tests.core.rules.test_exploding import GROWS
from tests.core.sketches import at


@table(
    {
        "healthy": ([HOLDS_BOTH, Steps(20)],),
        "an explosion and its NaN": ([Steps(5), GROWS, Steps(2, a=nan, loss=nan, growth=nan)], "exploding"),
        "an explosion and the layer that it saturates": (
            [Steps(5), GROWS, Steps(30, a=0.0, b=1e9, loss=1e9)],
            "exploding",
        ),
        "a NaN and the updates that it stops": ([HOLDS_BOTH, Steps(40, a=nan, update=None)], "backward"),
        "a cut and its still weights": ([HOLDS_BOTH, Steps(20, a=CUT, moves="b")], "stop_gradient"),
        "a cut beside a NaN": (
            [HOLDS_BOTH, Steps(20, a=CUT, b=nan, growth=nan, moves="b")],
            "stop_gradient",
            "backward",
        ),
        "dropped weights in half precision": (
            [Handling("dropped", ["a", "b"], at(5)), Steps(20, moves="", dtype="float16")],
            "not_updated",
        ),
        "a skipped batch hides nothing": (
            [Steps(1, a=nan, update=None), Steps(20, update={"reused": ["a"]})],
            "stale_gradient",
            "backward",
        ),
    }
)
def test_each_fault_is_told_once(run, expected):
    findings = FindingWriter(judge(history_of(run)), {}, Excuses()).findings()
    assert [finding.kind for finding in findings] == expected


def test_each_rule_is_listed_once_and_has_a_table():
    files = sorted({each.name for each in pkgutil.iter_modules(rules.__path__)} - {"common"})
    assert sorted(rule.__name__.rpartition(".")[2] for row in rules.RULES for rule in row) == files
    assert [name for name in files if not Path(__file__).with_name(f"test_{name}.py").exists()] == []
