import pymc as pm
import pytest

from tests.backends.theano import models
from tests.docs.pages import run_examples
from tests.support import ROOT


@pytest.mark.parametrize("build", models.HEALTHY)
def test_healthy_model_has_the_samplers_gradient(build):
    model = models.built(pm, build)
    models.check_healthy(model.logp(), model.value_vars, model.initial_point(), model.compile_dlogp())


def test_black_box_rules_out_nuts():
    model = models.built(pm, models.black_box)
    models.check_black_box(model.logp(), model.value_vars)


def test_continuous_switch_point_gets_only_its_priors_gradient():
    model = models.built(pm, models.switch_point)
    models.check_switch_point(model.logp(), model.datalogp, model.value_vars)


def test_sampling_under_run(tmp_path):
    models.check_sampling(tmp_path, "pymc")


def test_the_manual(tmp_path):
    run_examples(ROOT / "docs/frameworks/pymc.md", tmp_path)
