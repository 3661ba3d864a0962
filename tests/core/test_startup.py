"""What gradbridge has loaded and drawn by the time that the user's code runs."""

import pytest

import gradbridge
from tests.support import ROOT, python

# A library may read the environment or draw a random number as it loads, so the script must be the first.
BEFORE = """import random, sys
random.seed(0)
state, loaded = random.getstate(), set(sys.modules)
"""
NEWLY_LOADED = """
packages = {name.partition(".")[0] for name in set(sys.modules) - loaded} - sys.stdlib_module_names
print([name for name in packages if not name.startswith("gradbridge")])
"""


def test_only_pluggy_is_loaded_before_the_scripts_first_line(tmp_path):
    (tmp_path / "train.py").write_text(f"import sys\nloaded = sys.loaded\n{NEWLY_LOADED}")
    launch = f"{BEFORE}sys.loaded = loaded\nimport gradbridge.cli\ngradbridge.cli.main()"
    options = ["--json", "r.json", "--html", "r.html", "--verify"]
    assert python("-c", launch, "run", *options, "train.py", cwd=tmp_path).stdout == "['pluggy']\n"


def test_only_pluggy_is_loaded_by_a_watch_and_by_the_names_that_the_manual_spells_with_dots():
    program = f"""{BEFORE}import gradbridge
gradbridge.testing.assert_gradients_flow, gradbridge.plugin.Backend
with gradbridge.watch():
    pass
{NEWLY_LOADED}"""
    assert python("-c", program).stdout == "['pluggy']\n"


def test_another_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'tests'"):
        _ = gradbridge.tests


def test_a_whole_run_draws_no_random_number():
    program = f"""{BEFORE}import numpy as np
np.random.seed(0)
import gradbridge
from tests.core import sketches
gradbridge.register(sketches)
with gradbridge.watch() as watcher:
    sketches.train([sketches.with_cut(["a"], ["b"])] * 40)
(report,) = watcher.reports
report.to_html(), gradbridge.Report.from_json(report.to_json())
print(random.getstate() == state, np.random.random() == np.random.RandomState(0).random())
"""
    assert python("-c", program, cwd=ROOT).stdout == "True True\n"
