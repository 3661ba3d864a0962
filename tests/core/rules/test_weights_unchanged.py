from gradbridge.plugin import Handling
from gradbridge.watching.rules import weights_unchanged
from tests.core.rules.runs import CUT_SHORT, Steps, results, table


@table(
    {
        "nothing moves": ([Steps(5, moves="")], "error not_updated a b, line 8"),
        "it may yet move": ([Steps(5, moves=""), CUT_SHORT], "too early"),
        "too few updates": ([Steps(4, moves="")],),
        "one moves": ([Steps(5, moves="b")],),
        "the optimizer masks them": ([Handling("masked", ["a", "b"]), Steps(5, moves="")],),
    }
)
def test_rule(run, expected):
    assert results(weights_unchanged, run) == expected
