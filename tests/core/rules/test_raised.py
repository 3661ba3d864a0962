from gradbridge.analysis.assessment import Assessment, Judgement
from gradbridge.watching.history import events
from gradbridge.watching.rules import raised
from tests.core.rules.runs import CUT, Steps, parameters, results, table

A, B = parameters()
RAISED = events.Raised(5, Assessment({"a": Judgement(A, CUT), "b": Judgement(B, None)}))


@table(
    {
        "earlier steps were healthy": ([Steps(4), RAISED], "error stop_gradient a, line 3, step 5"),
        "a later step gives the gradient": ([Steps(4), RAISED, Steps(1)],),
        "a later step does not": (
            [Steps(4), RAISED, Steps(1, a=CUT)],
            "error stop_gradient a, line 3, step 5",
        ),
    }
)
def test_rule(run, expected):
    assert results(raised, run) == expected
