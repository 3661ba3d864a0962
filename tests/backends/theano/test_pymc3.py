import pymc3 as pm
import pytest

from tests.backends.theano import models
from tests.docs.pages import run_examples
from tests.support import ROOT


def built(build):
    with pm.Model() as model:
        build(pm)
    return model


@pytest.mark.parametrize("build", models.HEALTHY)
def test_healthy_model_has_the_samplers_gradient(build):
    model = built(build)
    models.check_healthy(model.logpt, model.free_RVs, model.test_point, model.fastdlogp())


def test_black_box_rules_out_nuts():
    model = built(models.black_box)
    models.check_black_box(model.logpt, model.free_RVs)


def test_continuous_switch_point_gets_only_its_priors_gradient():
    model = built(models.switch_point)
    models.check_switch_point(model.logpt, model.datalogpt, model.free_RVs)


def test_sampling_under_run(tmp_path):
    models.check_sampling(tmp_path, "pymc3")


def test_the_manual(tmp_path):
    run_examples(ROOT / "docs/frameworks/pymc3.md", tmp_path)
