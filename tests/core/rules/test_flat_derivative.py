from gradbridge.analysis.fault import Conclusion, Fault
from gradbridge.analysis.magnitudes import Magnitudes
from gradbridge.watching.rules import flat_derivative
from tests.core.rules.runs import FAULT, Steps, results, table
from tests.core.sketches import at

FLAT = {
    "magnitudes": Magnitudes(flat_derivatives=[Conclusion(Fault("dead_term", location=at(FAULT)), ["a"])])
}


@table(
    {
        "in each trace": ([Steps(2, found=FLAT)], "error dead_term a, line 3"),
        "in the only one": ([Steps(1, found=FLAT)], "note dead_term a, line 3"),
        "only at the start": ([Steps(2, found=FLAT), Steps(1, found={"magnitudes": Magnitudes()})],),
        "never": ([Steps(2, found={"magnitudes": Magnitudes()})],),
    }
)
def test_rule(run, expected):
    assert results(flat_derivative, run) == expected
