import numpy as np

from gradbridge.analysis.fault import Fault
from gradbridge.analysis.magnitudes import Magnitudes
from gradbridge.plugin import Silence
from gradbridge.watching.rules import dead_units
from tests.core.rules.runs import FAULT, SHAPE, Steps, results, table
from tests.core.sketches import at


def silent(count, units, loss=1.0):
    mask = np.isin(np.arange(SHAPE[0]), units)
    found = Magnitudes(activations={"a": (Fault("dead_units", "relu", at(FAULT)), mask.mean())})
    return Steps(count, loss=loss, seen={"silence": {"a": Silence(mask, mask)}}, found={"magnitudes": found})


@table(
    {
        "most are dead": ([silent(8, range(30))], "warning dead_units a, line 3, step 1"),
        "too few samples": ([silent(7, range(30))],),
        "over half are": ([silent(8, range(20))], "note dead_units a, line 3, step 1"),
        "half are": ([silent(8, range(16))],),
        "the model has learnt": (
            [Steps(1), silent(8, range(30), loss=0.05)],
            "note dead_units a, line 3, step 2",
        ),
        "they wake": ([silent(8, range(30)), silent(1, range(4))],),
        "for very long": ([silent(260, range(30))], "warning dead_units a, line 3, step 1"),
    }
)
def test_rule(run, expected):
    assert results(dead_units, run) == expected
