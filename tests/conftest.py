"""The fixtures that all areas share. support/selection.py decides which tests run."""

import kvx
import pytest

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.selection", "support.optional", "pytester"]


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames and metafunc.config.option.device == "cpu":
        metafunc.parametrize("isa", kvx._core.instruction_sets(), indirect=True)


@pytest.fixture
def isa(request, monkeypatch):
    """Runs a test once for each instruction set that this CPU has, or just once on a GPU."""
    if hasattr(request, "param"):
        monkeypatch.setenv("KVX_ISA", request.param)
        assert kvx._core.instruction_set() == request.param


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Returns the name of the device under test, and puts a conformance test's caches on it."""
    chosen = request.config.option.device
    if chosen != "cpu" and request.node.get_closest_marker("conformance"):
        from support import on_gpu

        on_gpu.install(monkeypatch, chosen)
    return "cuda:0" if chosen == "cuda" else chosen


@pytest.fixture(autouse=True)
def _exact_by_default(request, monkeypatch):
    """Holds kv4 to the same tolerances as the other formats, in a test that names no precision."""
    if request.node.get_closest_marker("conformance"):
        monkeypatch.setitem(kvx.Cache.__init__.__kwdefaults__, "precision", "exact")


@pytest.fixture(autouse=True)
def _restore_thread_count():
    """Keeps a test that changes the number of threads from changing it for the next."""
    before = kvx.get_num_threads()
    yield
    if kvx.get_num_threads() != before:
        kvx.set_num_threads(before)


@pytest.fixture
def driver():
    """Returns NVIDIA's driver, and afterwards waits for the work that the test left on the GPU."""
    from support import cuda_driver

    yield cuda_driver
    kvx.cuda.synchronize()
