import gc

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Hides what is alive before a test from the collector, which no longer lists what is frozen.

    A watch searches memory for models. So no test meets those of an earlier one, and none pays for a walk
    over four frameworks.
    """
    gc.collect()
    gc.freeze()
