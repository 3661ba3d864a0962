from gradbridge.watching.rules import zero_rate
from tests.core.rules.runs import CUT_SHORT, Steps, results, table

IDLE = Steps(3, moves="", update={"rates": {"a": 0.0, "b": 0.0}})


@table(
    {
        "zero throughout": ([IDLE], "error not_updated a b, line 8"),
        "it may be a warm-up": ([IDLE, CUT_SHORT], "too early"),
        "it was a warm-up": ([IDLE, Steps(3)],),
        "it has decayed": ([Steps(3), IDLE],),
        "one group": (
            [Steps(3, moves="b", update={"rates": {"a": 0.0, "b": 0.1}})],
            "note not_updated a, line 8",
        ),
    }
)
def test_rule(run, expected):
    assert results(zero_rate, run) == expected
