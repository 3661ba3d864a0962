from gradbridge.plugin import Refusal
from gradbridge.watching.history import events
from gradbridge.watching.rules import not_dense
from tests.core.rules.runs import SHAPE, Steps, parameters, results, table
from tests.core.sketches import at

SPARSE = events.Irregular(parameters("a"), "sparse")


def crashed(*shapes):
    return events.Crashed("AttributeError: no numpy", refusal=Refusal("sparse", at(5), shapes))


@table(
    {
        "it raises at the sparse gradient": ([SPARSE, Steps(1), crashed(SHAPE)], "error not_dense a, line 5"),
        "the line names no value": ([SPARSE, Steps(1), crashed()], "error not_dense a, line 5"),
        "it raises at a sparse input": ([SPARSE, Steps(1), crashed((4, 4))],),
        "all gradients are dense": ([Steps(1), crashed(SHAPE)],),
        "it raises at something else": ([SPARSE, Steps(1), events.Crashed("OSError: disk full")],),
    }
)
def test_rule(run, expected):
    assert results(not_dense, run) == expected
