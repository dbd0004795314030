import pytest

from tests.integer import cases
from tests.integer.interpreter import Interpreter


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    cases.on_machine(monkeypatch, Interpreter())


@pytest.mark.parametrize("options", [{}, cases.EVERY_OPTION], ids=["defaults", "every option"])
@pytest.mark.parametrize("name", cases.NETWORKS)
def test_awkward_networks_match_the_reference(name, options):
    cases.assert_matches_reference(cases.NETWORKS[name](), "cpu", **options)


@pytest.mark.parametrize("seed", range(16))
def test_random_networks_match_the_reference(seed):
    cases.assert_matches_reference(cases.random_network(seed), "cpu", **cases.random_options(seed))
