from dataclasses import replace

import jax
import pytest
from hypothesis import given

import gradbridge
from gradbridge.testing import conformance_checks
from gradbridge_jax.backend import JaxBackend
from tests.across.programs import PORTABLE_CAUSES, check_program, programs, seeded
from tests.backends.jax.blocks import BLOCKS
from tests.cases.expectations import cases_in, check_case
from tests.support import python

EXAMPLES = JaxBackend().examples()


@pytest.mark.parametrize("check", conformance_checks(BLOCKS), ids=str)
def test_conformance(check):
    check()


@seeded(12)
@given(programs((*PORTABLE_CAUSES, "left_framework")))
def test_random_programs(program):
    check_program(program, BLOCKS)


@seeded(12)
@given(programs())
def test_random_programs_under_jit_and_remat(program):
    check_program(program, replace(BLOCKS, wrap=lambda loss: jax.jit(jax.checkpoint(loss))))


@cases_in("jax")
def test_case(path):
    check_case(path)


def report_of(source):
    namespace = {}
    exec(compile(source, "example.py", "exec"), namespace)
    assert isinstance(namespace["report"], gradbridge.Report)
    return namespace["report"]


@pytest.mark.parametrize("kind", EXAMPLES)
def test_example(kind):
    assert kind in [finding.kind for finding in report_of(EXAMPLES[kind].broken).findings]
    assert report_of(EXAMPLES[kind].fixed).findings == ()


def test_jax_is_imported_only_for_its_own_values_and_loads_no_other_framework():
    program = """
import sys, numpy, gradbridge, gradbridge_jax
backend = gradbridge_jax.gradbridge_backend()
backend.owns(object()), backend.version(), backend.examples(), gradbridge.densify({"a": numpy.ones(2)})
assert "jax" not in sys.modules
import jax
assert gradbridge.diagnose(lambda p: (p ** 2).sum(), jax.numpy.ones(2)).ok
assert not {"flax", "equinox", "keras", "torch", "tensorflow", "pytensor"} & set(sys.modules)
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr
