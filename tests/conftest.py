import itertools

import kvx
import pytest

pytest.register_assert_rewrite("model", "helpers")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "metal"],
        help="with a GPU: run the conformance tests on it, and its own tests, and no others",
    )


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames and metafunc.config.option.device == "cpu":
        metafunc.parametrize("isa", kvx._core.instruction_sets(), indirect=True)


def pytest_collection_modifyitems(config, items):
    turns = itertools.cycle(range(7))  # prime, so that every value of each parameter comes up

    def wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if config.option.device == "cpu":
            return not marks & {"metal", "emulator"}
        if "emulator" in marks:
            return "emulator" in kvx._core.hardware_name("metal")
        if "sampled" in marks and "emulator" in kvx._core.hardware_name("metal") and next(turns):
            return False
        return "metal" in marks or ("conformance" in marks and "cpu_only" not in marks)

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
    if request.config.option.device == "metal" and request.node.get_closest_marker("conformance"):
        import on_metal

        on_metal.install(monkeypatch)
    return request.config.option.device


@pytest.fixture(autouse=True)
def _same_threads():
    before = kvx.get_num_threads()
    yield
    if kvx.get_num_threads() != before:
        kvx.set_num_threads(before)
