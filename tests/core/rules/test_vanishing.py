from gradbridge.analysis.fault import Fault
from gradbridge.analysis.magnitudes import Magnitudes, Slope
from gradbridge.watching.history import events
from gradbridge.watching.rules import vanishing
from tests.core.rules.runs import FAULT, Steps, results, table
from tests.core.sketches import at


def tiny(count, moves="b", loss=1.0, **slope):
    shrinking = {"a": Slope(Fault("vanishing", location=at(FAULT)), 1e-9, **slope)}
    return Steps(count, a=1e-9, moves=moves, loss=loss, found={"magnitudes": Magnitudes(shrinking)})


@table(
    {
        "tiny from the start": ([tiny(6)], "warning vanishing a, line 3, step 1"),
        "too few samples": ([tiny(4)],),
        "the optimizer makes up for it": ([tiny(6, moves="ab")],),
        "rounding noise that moves the weights": (
            [tiny(6, moves="ab", cancels=True)],
            "warning vanishing a, line 3, step 1",
        ),
        "behind a factor that learns": ([tiny(6, factors=["b"])],),
        "late and short": ([Steps(20), tiny(40)],),
        "late and lasting": ([Steps(20), tiny(60)], "warning vanishing a, line 3, step 21"),
        "the fit has converged": ([Steps(20), tiny(60, loss=1e-4)],),
        "it is meant to stay fixed": ([events.Declared("fixed", ["a"]), tiny(6)],),
    }
)
def test_rule(run, expected):
    assert results(vanishing, run) == expected
