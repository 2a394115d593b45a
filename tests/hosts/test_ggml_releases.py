"""Every ggml release that the plug-in accepts, against float64."""

import os

import pytest
from support.ggml_cases import CASES, check_served, run_cases
from support.ggml_releases import RELEASES, libraries_of
from support.native import on_x86_linux

pytestmark = [pytest.mark.slow, on_x86_linux]


@pytest.mark.parametrize("release", RELEASES)
def test_a_release(release):
    environment = os.environ | {"KVX_GGML_VERBOSE": "1"}
    outcomes, said = run_cases(libraries_of(release), CASES.values(), env=environment)
    assert said[0] == f"kvx: serving flash attention on the CPU for ggml {release}."
    for case, outcome in zip(CASES.values(), outcomes, strict=True):
        # The driver leaves out a list of rows where ggml has no such thing.
        if outcome is not None or case.rows is None:
            check_served(case, outcome)
