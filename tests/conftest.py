import kvx
import pytest

pytest.register_assert_rewrite("model", "helpers")


@pytest.fixture(params=kvx._core.instruction_sets())
def isa(request, monkeypatch):
    """Runs a test once for each instruction set that this CPU has."""
    monkeypatch.setenv("KVX_ISA", request.param)
    assert kvx._core.instruction_set() == request.param
    return request.param


@pytest.fixture(autouse=True)
def _same_threads():
    before = kvx.get_num_threads()
    yield
    if kvx.get_num_threads() != before:
        kvx.set_num_threads(before)
