import gc
import os
import tempfile

import pytest


def pytest_configure(config):
    """Many tests have JAX compile the same program. Writes take no lock, so each process has a cache."""
    folder = tempfile.TemporaryDirectory(prefix="jax-cache-")
    config.add_cleanup(folder.cleanup)
    os.environ.update(JAX_COMPILATION_CACHE_DIR=folder.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Hides what is alive before a test from the collector, which no longer lists what is frozen.

    A watch searches memory for models. So no test meets those of an earlier one, and none pays for a walk
    over four frameworks.
    """
    gc.collect()
    gc.freeze()
