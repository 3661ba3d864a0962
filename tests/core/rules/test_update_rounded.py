from gradbridge.watching.rules import update_rounded
from tests.core.rules.runs import CUT_SHORT, Steps, results, table


@table(
    {
        "all are stuck": ([Steps(9, moves="", dtype="bfloat16")], "warning not_updated a b, line 8"),
        "only one is": ([Steps(9, moves="b", dtype="float16")], "note not_updated a, line 8"),
        "they move": ([Steps(9, dtype="bfloat16")],),
        "too few updates": ([Steps(7, moves="", dtype="bfloat16")],),
        "in float32": ([Steps(9, moves="")],),
        "the rate is still rising": (
            [
                Steps(8, moves="", dtype="bfloat16"),
                Steps(1, moves="", dtype="bfloat16", update={"rates": {"a": 0.2}}),
                CUT_SHORT,
            ],
            "too early",
        ),
    }
)
def test_rule(run, expected):
    assert results(update_rounded, run) == expected
