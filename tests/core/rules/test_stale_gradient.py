from gradbridge.watching.rules import stale_gradient
from tests.core.rules.runs import Steps, results, table


def reusing(count):
    return Steps(count, update={"reused": ["a"]})


@table(
    {
        "never cleared": ([Steps(1), reusing(3)], "error stale_gradient a, line 8, step 2"),
        "cleared once an epoch": ([Steps(1), reusing(2)] * 4, "error stale_gradient a, line 8, step 2"),
        "twice": ([Steps(1), reusing(2)],),
        "only at the start": ([Steps(1), reusing(3), Steps(20)],),
    }
)
def test_rule(run, expected):
    assert results(stale_gradient, run) == expected
