import gc
import os
import re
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


@pytest.fixture(autouse=True)
def nothing_is_swallowed(request, tmp_path_factory):
    """An exception that gradbridge swallows fails the test, in a child process too.

    `@pytest.mark.swallows(pattern)` excuses those in whose log entry the pattern is found.
    """
    log = tmp_path_factory.getbasetemp() / "swallowed.log"
    log.write_text("")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADBRIDGE_DEBUG_FILE", str(log))
        yield
    excused = ["|".join(mark.args) for mark in request.node.iter_markers("swallows")]
    entries = re.split("(?m)^(?=gradbridge debug: )", log.read_text(encoding="utf-8"))
    faults = [e for e in entries if "Traceback" in e and not any(re.search(each, e) for each in excused)]
    if faults:
        pytest.fail(f"gradbridge swallowed an exception:\n{''.join(faults)}", pytrace=False)
