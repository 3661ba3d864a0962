from gradbridge.plugin import Handling
from gradbridge.watching.rules import update_undone
from tests.core.rules.runs import Load, Steps, results, table
from tests.core.sketches import at

LOADS = Handling("overwritten", ["a", "b"], at(5))


@table(
    {
        "loaded in each step": ([LOADS, *[Load(0), Steps(1)] * 6], "error not_updated a b, line 5"),
        "the line was not seen": ([Load(0), Steps(1)] * 6, "error not_updated a b, line 8"),
        "adapting to each batch": (
            [LOADS, *[Load(0), Steps(1, loss=float)] * 6],
            "note not_updated a b, line 5",
        ),
        "loaded once": ([Steps(6), LOADS, Load(0), Steps(6)],),
    }
)
def test_rule(run, expected):
    assert results(update_undone, run) == expected
