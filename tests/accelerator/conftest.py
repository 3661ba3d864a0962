import pytest

from tests.accelerator import device


@pytest.fixture(scope="session")
def loaded():
    return device.load()


@pytest.fixture(autouse=True)
def sim(loaded):
    yield loaded
    loaded.capturing.value = loaded.spoiled.value = loaded.no_double.value = 0
