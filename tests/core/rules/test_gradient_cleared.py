from gradbridge.plugin import Handling, Update
from gradbridge.watching.history import events
from gradbridge.watching.rules import gradient_cleared
from tests.core.rules.runs import CUT_SHORT, UPDATE, Steps, parameters, results, table
from tests.core.sketches import at

NO_CALL = events.Updated(1, 1, Update(parameters(), at(UPDATE), without_gradient=["a", "b"]))


def handed_none(names):
    return Steps(3, moves=set("ab") - set(names), update={"without_gradient": list(names)})


@table(
    {
        "cleared before the update": (
            [Handling("cleared", ["a", "b"], at(5)), handed_none("ab")],
            "error not_updated a b, line 5",
        ),
        "chosen layers": (
            [Handling("cleared", ["a"], at(5)), handed_none("a")],
            "note not_updated a, line 5",
        ),
        "cleared after the update": ([Handling("cleared", ["a", "b"], at(5)), Steps(3)],),
        "gone on a line that was not seen": ([handed_none("ab")], "error not_updated a b, line 8"),
        "it may yet come": ([handed_none("ab"), CUT_SHORT], "too early"),
        "no gradient call": ([NO_CALL] * 3, "error not_updated a b, line 8"),
        "one unused head": ([handed_none("a")],),
    }
)
def test_rule(run, expected):
    assert results(gradient_cleared, run) == expected
