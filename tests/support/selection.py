"""A pytest plug-in that decides which tests run, by their tier and by the device."""

import os
from pathlib import Path

import kvx
import pytest

from support.sampling import choose_cases

# For each value of --tier, the tiers of the tests that it runs.
TIERS_TO_RUN = {"basic": {"basic"}, "ci": {"basic", "ci"}, "slow": {"slow"}}
GPUS = "cuda", "metal"
LEFT_OUT_OF_SAMPLE = pytest.StashKey[bool]()


def pytest_addoption(parser):
    group = parser.getgroup("kvx")
    group.addoption(
        "--tier",
        default="basic",
        choices=list(TIERS_TO_RUN),
        help="basic: the tests that need only a compiler. ci: those, and the tests marked ci. "
        "slow: the tests marked slow. A file that is named runs whatever its tier",
    )
    group.addoption(
        "--device",
        default="cpu",
        choices=["cpu", *GPUS],
        help="with a GPU: run the conformance tests on it, and its own tests, and no others",
    )
    group.addoption(
        "--unsampled",
        action="store_true",
        help="on an emulator: run every case of the tests marked sampled",
    )


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Samples a function's cases here, where all are known whatever the command line names."""
    made = yield
    if not isinstance(made, list):
        return made
    cases = [item for item in made if item.get_closest_marker("sampled")]
    chosen = choose_cases({item.name: _parameters(item) for item in cases})
    for item in cases:
        item.stash[LEFT_OUT_OF_SAMPLE] = item.name not in chosen
    return made


def pytest_collection_modifyitems(config, items):
    options = config.option
    named_files = {_path_of(argument, config) for argument in config.args}
    on_emulator = "emulator" in kvx._core.hardware_name(options.device)

    def is_wanted(item):
        is_named = item.path in named_files
        if _tier_of(item) not in TIERS_TO_RUN[options.tier] and not is_named:
            return False
        if not _runs_on(item, options.device):
            return False
        if on_emulator:
            return options.unsampled or not item.stash.get(LEFT_OUT_OF_SAMPLE, False)
        return not item.get_closest_marker("emulator")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = [item for item in items if is_wanted(item)]


def _tier_of(item):
    for tier in "slow", "ci":
        if item.get_closest_marker(tier):
            return tier
    return "basic"


def _runs_on(item, device):
    marks = {mark.name for mark in item.iter_markers()}
    if device == "cpu":
        return marks.isdisjoint(GPUS)
    if device in marks:
        return True
    excepted = [mark.kwargs.get("on", device) for mark in item.iter_markers("cpu_only")]
    return "conformance" in marks and device not in excepted


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _path_of(argument, config):
    """Returns the file or folder of an argument such as tests/x/test_y.py::test_z."""
    path = config.invocation_params.dir / argument.partition("::")[0]
    return Path(os.path.normpath(path))
