from gradbridge.plugin import Handling
from gradbridge.watching.rules import never_stepped
from tests.core.rules.runs import HOLDS_BOTH, UNDER_WAY, Steps, results, table


@table(
    {
        "it steps": ([HOLDS_BOTH, Steps(5)],),
        "it never does": ([HOLDS_BOTH, Steps(5, update=None)], "error not_updated a b, line 7"),
        "too few steps": ([HOLDS_BOTH, Steps(4, update=None)], "too early"),
        "it may be accumulating": ([HOLDS_BOTH, Steps(1099, update=None), UNDER_WAY], "too early"),
        "for longer than anyone does": (
            [HOLDS_BOTH, Steps(1100, update=None), UNDER_WAY],
            "error not_updated a b, line 7",
        ),
        "the gradients are only read": ([HOLDS_BOTH, Handling("read", ["a", "b"]), Steps(5, update=None)],),
        "there is no optimizer": ([Steps(5, update=None)],),
    }
)
def test_rule(run, expected):
    assert results(never_stepped, run) == expected
