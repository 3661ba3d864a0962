from gradbridge.plugin import Handling
from gradbridge.watching.rules import gradient_wasted
from tests.core.rules.runs import Steps, results, table
from tests.core.sketches import at

THROWN = Handling("unused", ["a", "b"], at(5))
ROUND = [*[Steps(1, update=None), THROWN] * 3, Steps(1)]


@table(
    {
        "one batch in four is used": (ROUND * 5, "warning wrong_update a b, line 5"),
        "accumulation": ([Steps(3, update=None), Steps(1)] * 5,),
        "the script reads them": ([Handling("read", ["a", "b"]), *ROUND * 5],),
        "only at first": ([*ROUND * 3, Steps(60)],),
        "one update after the loop": (
            [*[Steps(1, update=None), THROWN] * 9, Steps(1)],
            "error not_updated a b, line 8",
        ),
    }
)
def test_rule(run, expected):
    assert results(gradient_wasted, run) == expected
