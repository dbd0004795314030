import pytest

from tests.integer import cases
from tests.integer.cuda.emulated_machine import EmulatedMachine

pytestmark = pytest.mark.usefixtures("cxx_compiler")


@pytest.mark.parametrize(
    ("name", "capability", "options"),
    [
        ("residual", 90, {}),
        ("pooled", 75, {}),
        ("flat", 90, cases.EVERY_OPTION),
        ("forked", 90, {}),
    ],
)
def test_awkward_networks_match_the_reference(name, capability, options, monkeypatch):
    cases.on_machine(monkeypatch, EmulatedMachine(capability))
    cases.assert_matches_reference(cases.NETWORKS[name](), "cpu", steps=2, **options)
