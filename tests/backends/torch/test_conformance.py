import pytest
from hypothesis import given

from gradbridge.testing import conformance_checks
from gradbridge.wording.catalogue import KINDS
from gradbridge_torch import TorchBackend
from tests.across.programs import check_program, programs, seeded
from tests.backends.torch.blocks import BLOCKS
from tests.cases.expectations import cases_in, check_case

EXAMPLES = TorchBackend().examples()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@cases_in("torch")
def test_case(path):
    check_case(path)


@pytest.mark.parametrize("check", conformance_checks(BLOCKS), ids=str)
def test_conformance(check):
    check()


@seeded(150)
@given(programs([cause for cause in BLOCKS.cuts if cause != "no_gradient_rule"]))
def test_random_programs(program):
    check_program(program, BLOCKS)


def report_of(source):
    namespace = {}
    exec(compile(source, "example.py", "exec"), namespace)
    return namespace["report"]


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"rank_mismatch", "not_observed"}))
def test_example(kind):
    broken, fixed = EXAMPLES[kind]
    assert kind in {finding.kind for finding in report_of(broken).findings}
    assert not report_of(fixed).findings
