from gradbridge.plugin import Handling
from gradbridge.watching.history import events
from gradbridge.watching.rules import not_in_optimizer
from tests.core.rules.runs import HOLDS_BOTH, UNDER_WAY, UNUSED, Steps, results, table
from tests.core.sketches import at

HOLDS_B, MADE = events.Held(["b"], stepped=False), Handling("optimizer_made", ["b"], at(2))
LEFT_OUT = Steps(3, moves="b")


@table(
    {
        "all are held": ([HOLDS_BOTH, Steps(3)],),
        "no optimizer was seen": ([LEFT_OUT],),
        "one is left out": ([HOLDS_B, MADE, LEFT_OUT], "warning not_in_optimizer a, line 2"),
        "its optimizer may yet come": ([HOLDS_B, LEFT_OUT, UNDER_WAY],),
        "it is updated by hand": ([HOLDS_B, Steps(3)],),
        "it came after the optimizer": (
            [HOLDS_B, MADE, Handling("made_after_optimizer", ["a"], at(5)), LEFT_OUT],
            "warning not_in_optimizer a, line 5",
        ),
        "it is made anew in each pass": (
            [HOLDS_B, Handling("made_in_forward", ["a"], at(5)), Steps(3)],
            "warning not_in_optimizer a, line 5",
        ),
        "the optimizer holds a copy": (
            [HOLDS_B, MADE, Steps(3, b=UNUSED, moves="")],
            "warning not_in_optimizer a, line 2",
        ),
        "an input": ([HOLDS_B, events.Declared("inputs", ["a"]), LEFT_OUT],),
    }
)
def test_rule(run, expected):
    assert results(not_in_optimizer, run) == expected
