import itertools

import kvx
import pytest

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "cuda", "metal"],
        help="with a GPU: run the conformance tests on it, and its own tests, and no others",
    )


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames and metafunc.config.option.device == "cpu":
        metafunc.parametrize("isa", kvx._core.instruction_sets(), indirect=True)


def pytest_collection_modifyitems(config, items):
    turns = itertools.cycle(range(7))  # prime, so that every value of each parameter comes up

    device = config.option.device
    emulated = "emulator" in kvx._core.hardware_name(device)

    def wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if device == "cpu":
            return not marks & {"cuda", "metal"}
        if ("emulator" in marks and not emulated) or (
            "sampled" in marks and emulated and next(turns)
        ):
            return False
        exceptions = [mark.kwargs.get("on", device) for mark in item.iter_markers("cpu_only")]
        return device in marks or ("conformance" in marks and device not in exceptions)

    verdicts = {item: wanted(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not verdicts[item]])
    items[:] = filter(verdicts.get, items)


@pytest.fixture
def isa(request, monkeypatch):
    """Runs a test once for each instruction set that this CPU has."""
    if hasattr(request, "param"):
        monkeypatch.setenv("KVX_ISA", request.param)
        assert kvx._core.instruction_set() == request.param


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    chosen = request.config.option.device
    if chosen != "cpu" and request.node.get_closest_marker("conformance"):
        from support import on_gpu

        on_gpu.install(monkeypatch, chosen)
    return "cuda:0" if chosen == "cuda" else chosen


@pytest.fixture(autouse=True)
def _same_threads():
    before = kvx.get_num_threads()
    yield
    if kvx.get_num_threads() != before:
        kvx.set_num_threads(before)


@pytest.fixture
def driver():
    from support import cuda_driver

    yield cuda_driver
    kvx.cuda.synchronize()
