"""Random operations against a model made of Python lists, with every free slot poisoned."""

import pytest
from support.model import FORMATS
from support.state_machine import run_random_operations

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize("format", FORMATS)
def test_random_operations(format, device):
    examples = 40 if device == "cpu" else 4  # The emulators are slow.
    run_random_operations(format, examples, steps=40)
