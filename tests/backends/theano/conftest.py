import sys

import pytest

from tests.backends.theano.installed import NAME

# The two libraries cannot share an environment.
collect_ignore = (
    ["test_pytensor.py", "test_pymc.py"] if NAME == "theano" else ["test_theano_pymc.py", "test_pymc3.py"]
)
if sys.version_info >= (3, 11):  # pymc3 needs a SciPy that ends at Python 3.10.
    collect_ignore.append("test_pymc3.py")


def pytest_collection_modifyitems(items):
    """The tests use the spellings that both libraries know, some of which PyTensor has deprecated."""
    for item in items:
        if item.nodeid.startswith("tests/backends/theano"):
            item.add_marker(pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"))
