from tests.cases.expectations import cases_in, check_case


@cases_in("tensorflow")
def test_case(path):
    check_case(path)
