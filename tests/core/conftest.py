import pytest

import gradbridge
from tests.core import sketches


@pytest.fixture(autouse=True)
def sketch_backend():
    gradbridge.register(sketches)
    yield
    gradbridge.unregister(sketches)


@pytest.fixture
def plug_in():
    """Registers plugins for the length of one test."""
    plugins = []

    def register(plugin, name=None):
        gradbridge.register(plugin, name)
        plugins.append(plugin)

    yield register
    for plugin in plugins:
        gradbridge.unregister(plugin)
