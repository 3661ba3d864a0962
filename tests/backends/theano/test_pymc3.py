import pymc3 as pm
import pytest

from tests.backends.theano import models
from tests.backends.theano.installed import library
from tests.docs.pages import run_examples
from tests.support import ROOT

# Importing pymc3 switches test values on for the whole process. They stay on for these tests alone.
library.config.compute_test_value = "off"


@pytest.fixture(autouse=True)
def with_test_values():
    with library.config.change_flags(compute_test_value="raise"):
        yield


@pytest.mark.parametrize("build", models.HEALTHY)
def test_healthy_model_has_the_samplers_gradient(build):
    model = models.built(pm, build)
    models.check_healthy(model.logpt, model.free_RVs, model.test_point, model.fastdlogp())


def test_black_box_rules_out_nuts():
    model = models.built(pm, models.black_box)
    models.check_black_box(model.logpt, model.free_RVs)


def test_continuous_switch_point_gets_only_its_priors_gradient():
    model = models.built(pm, models.switch_point)
    models.check_switch_point(model.logpt, model.datalogpt, model.free_RVs)


def test_sampling_under_run(tmp_path):
    models.check_sampling(tmp_path, "pymc3")


def test_the_manual(tmp_path):
    run_examples(ROOT / "docs/frameworks/pymc3.md", tmp_path)
