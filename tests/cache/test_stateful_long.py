"""Long histories of random operations. A failure prints its own."""

import pytest
from support.model import FORMATS
from support.state_machine import run_random_operations

pytestmark = [pytest.mark.slow, pytest.mark.conformance]


@pytest.mark.parametrize("format", FORMATS)
def test_long_histories_of_random_operations(format):
    run_random_operations(format, examples=50, steps=120)
