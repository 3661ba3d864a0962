import pytest

from tests.backends.tensorflow.helpers import IS_KERAS_3
from tests.cases.expectations import cases_in, check_case


@cases_in("tensorflow")
def test_case(path):
    if "keras.ops" in path.read_text() and not IS_KERAS_3:
        pytest.skip("needs Keras 3")
    check_case(path)
