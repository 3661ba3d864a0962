import pytest
from hypothesis import given

from gradbridge.testing import conformance_checks
from tests.across.programs import check_program, programs, seeded
from tests.backends.tensorflow.blocks import BLOCKS, TRACED_BLOCKS


@pytest.mark.parametrize("check", conformance_checks(BLOCKS), ids=str)
def test_eager(check):
    check()


@pytest.mark.parametrize("check", conformance_checks(TRACED_BLOCKS), ids=str)
def test_traced(check):
    check()


@seeded()
@given(programs(tuple(BLOCKS.cuts)))
def test_random_eager_programs(program):
    check_program(program, BLOCKS)


@seeded(15)
@given(programs(tuple(TRACED_BLOCKS.cuts)))
def test_random_traced_programs(program):
    check_program(program, TRACED_BLOCKS)
