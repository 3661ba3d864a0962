import numpy as np
import pymc as pm
import pytest

import gradbridge
from tests.backends.theano import models
from tests.docs.pages import run_examples
from tests.support import ROOT, blamed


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


@pytest.mark.parametrize("rebuilt", [False, True])
def test_cut_under_advi_is_a_note_on_its_line(rebuilt):
    """PyMC rebuilds the elementwise ops on a scalar variable when it broadcasts them."""
    with gradbridge.watch() as watcher, pm.Model():
        slope = pm.Normal("slope")
        level = pm.math.floor(slope if rebuilt else slope * np.arange(2))
        pm.Normal("seen", level + pm.Normal("offset"), observed=[1.0, 2.0])
        pm.fit(3, progressbar=False, random_seed=0)
    (finding,) = watcher.reports[0].findings
    assert finding.kind == "partial_cut" and blamed(finding).startswith("level = ")


def test_the_manual(tmp_path):
    run_examples(ROOT / "docs/frameworks/pymc.md", tmp_path)
