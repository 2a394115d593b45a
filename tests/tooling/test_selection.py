"""Which tests run in each tier, and on an emulator."""

import kvx
import pytest
from support.paths import ROOT

TIERS = """
    import pytest

    def test_basic(): pass

    @pytest.mark.ci
    def test_ci(): pass

    @pytest.mark.slow
    def test_slow(): pass
"""
SAMPLED = """
    import pytest

    pytestmark = [pytest.mark.conformance, pytest.mark.sampled]

    @pytest.mark.parametrize("a", range(7))
    @pytest.mark.parametrize("b", range(10, 24))
    @pytest.mark.parametrize("c", "xy")
    def test_many(a, b, c): pass

    @pytest.mark.parametrize("a", range(3))
    def test_few(a): pass

    def test_one(): pass
"""


@pytest.fixture
def collect(pytester):
    """Returns a function that gives the names of the tests that some arguments select."""
    pytester.makepyprojecttoml((ROOT / "pyproject.toml").read_text())
    pytester.mkdir("tests")

    def selected(*arguments):
        record = pytester.inline_run("--collect-only", "-p", "support.selection", *arguments)
        return {item.name for item in record.getcall("pytest_collection_finish").session.items}

    return selected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {"test_basic"}),
        (["tests"], {"test_basic"}),
        (["--tier=ci"], {"test_basic", "test_ci"}),
        (["--tier=slow"], {"test_slow"}),
        (["./tests/test_tiers.py"], {"test_basic", "test_ci", "test_slow"}),
        (["tests/test_tiers.py::test_slow"], {"test_slow"}),
    ],
)
def test_a_tier_selects_unless_a_file_is_named(pytester, collect, arguments, expected):
    pytester.makepyfile(**{"tests/test_tiers": TIERS})
    assert collect(*arguments) == expected


@pytest.fixture
def on_emulator(pytester, collect, monkeypatch):
    monkeypatch.setattr(kvx._core, "hardware_name", lambda device: "an emulator")
    pytester.makepyfile(**{"tests/test_sampled": SAMPLED})
    return lambda *arguments: collect("--device=cuda", *arguments)


def test_an_emulator_runs_a_seventh_with_every_function_and_value(on_emulator):
    chosen = on_emulator()
    many = [name[len("test_many[") : -1] for name in chosen if name.startswith("test_many")]
    assert len(many) == 7 * 14 * 2 // 7
    assert len({value for case in many for value in case.split("-")}) == 7 + 14 + 2
    assert {"test_few[0]", "test_few[1]", "test_few[2]", "test_one"} < chosen
    assert len(on_emulator("--unsampled")) == 7 * 14 * 2 + 3 + 1


def test_a_cases_fate_does_not_depend_on_what_else_is_collected(pytester, on_emulator):
    chosen = on_emulator()
    pytester.makepyfile(**{"tests/test_earlier": SAMPLED.replace("test_", "test_other_")})
    assert {name for name in on_emulator() if "other" not in name} == chosen

    some = {f"test_many[x-{b}-{a}]" for b in (12, 13) for a in range(7)}
    assert on_emulator(*(f"tests/test_sampled.py::{name}" for name in some)) == some & chosen
