"""The range of transformers' releases. All other tests run on the newest."""

import importlib
import os
import re
import sys
import warnings

import kvx.transformers
import pytest
from kvx.transformers import _attention
from kvx.transformers._versions import NEXT_MAJOR, OLDEST
from support.paths import ROOT
from support.programs import run

OLDEST_RELEASE = "{}.{}.0".format(*OLDEST)
REQUIREMENT = "transformers>={}.{},<{}".format(*OLDEST, NEXT_MAJOR)
TESTS_FOR_THE_OLDEST = [
    "test_transformers.py::test_a_second_turn_and_deep_copies",
    "test_transformers.py::test_crop_select_and_reset",
    "test_transformers_models.py::test_architectures",
    "test_transformers_models.py::test_speculation_gives_the_greedy_tokens",
    "test_transformers_attention.py::test_the_warning_recommends_only_what_would_fuse",
    "test_transformers_layouts.py::test_layers_that_the_usual_settings_do_not_describe",
]


def import_with_version(version, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    importlib.reload(kvx.transformers)


def test_the_package_and_the_docs_state_the_same_range():
    assert f'"{REQUIREMENT}"' in (ROOT / "pyproject.toml").read_text()
    assert REQUIREMENT in (ROOT / "docs/transformers.md").read_text()


@pytest.mark.parametrize("version", ["4.57.1", "5.3.0", "5.23.9", "6.0.0.dev0"])
def test_a_version_outside_the_range_warns_once(version, monkeypatch):
    message = re.escape(f"{REQUIREMENT}, but {version} is installed")
    with pytest.warns(RuntimeWarning, match=message) as caught:
        import_with_version(version, monkeypatch)
    assert len(caught) == 1


@pytest.mark.parametrize("version", [OLDEST_RELEASE, "5.100.0rc1"])
def test_a_version_inside_the_range_is_silent(version, monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        import_with_version(version, monkeypatch)


def test_an_import_that_cannot_work_names_the_version(monkeypatch):
    monkeypatch.setattr(_attention, "AttentionMaskInterface", None)
    with pytest.raises(ImportError, match=r"4\.40\.0 is installed, with which it cannot be"):
        import_with_version("4.40.0", monkeypatch)


@pytest.mark.ci
def test_the_oldest_release(tmp_path):
    # The newest release's dependencies also serve the oldest.
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"
    run(*pip, "--target", tmp_path, f"transformers=={OLDEST_RELEASE}")
    paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

    # The same process reports the version that it has tested.
    script = (
        "import sys, pytest, transformers; status = pytest.main(sys.argv[1:]); "
        "print(transformers.__version__); sys.exit(status)"
    )
    tests = [f"tests/adapters/{test}" for test in TESTS_FOR_THE_OLDEST]
    options = "-q", "-p", "no:cacheprovider", "-k", "not greedy- and not beams-False"
    printed = run(sys.executable, "-c", script, *options, *tests, env=environment, cwd=ROOT)
    assert printed.split()[-1] == OLDEST_RELEASE
