from gradbridge.analysis.fault import Fault
from gradbridge.plugin import Handling
from gradbridge.watching.rules import no_gradient
from tests.core.rules.runs import CUT, UNDER_WAY, UNUSED, Steps, results, table


@table(
    {
        "healthy": ([Steps(20)],),
        "always cut": ([Steps(10, a=CUT), UNDER_WAY], "error stop_gradient a, line 3"),
        "unused may await its batch": ([Steps(99, a=UNUSED), UNDER_WAY],),
        "unused for long": ([Steps(100, a=UNUSED), UNDER_WAY], "warning never_read a"),
        "unused at the end": ([Steps(5, a=UNUSED)], "warning never_read a"),
        "one step trains it": ([Steps(60, a=UNUSED), Steps(1), Steps(60, a=UNUSED)],),
        "cut later": ([Steps(20), Steps(5, a=CUT)], "error stop_gradient a, line 3, step 21"),
        "cut briefly": ([Steps(20), Steps(4, a=CUT)],),
        "cut by a schedule": ([Steps(5), Steps(2, a=CUT), Steps(5), Steps(20, a=CUT)],),
        "frozen": ([Steps(5, a=Fault("not_trainable"))], "note not_trainable a"),
        "master weights": ([Steps(5, a=UNUSED, update={"with_gradient": ["a"]})],),
        "a library spares it": ([Handling("spared", ["a"]), Steps(5, a=UNUSED)], "note never_read a"),
    }
)
def test_rule(run, expected):
    assert results(no_gradient, run) == expected
