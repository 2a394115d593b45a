"""The sdist and a git URL, installed outside the checkout. Each is a whole build."""

import shutil

import pytest
from support.packages import build_sdist, check_installation, tracked
from support.paths import ROOT
from support.programs import run

pytestmark = pytest.mark.slow


def test_the_sdist_installs_and_runs_with_numpy_alone(tmp_path):
    check_installation(build_sdist(tmp_path / "sdist"), tmp_path)


def test_a_git_url_installs_and_runs_with_numpy_alone(tmp_path):
    repository = tmp_path / "repository"
    for name in tracked():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    git = "git", "-C", repository, "-c", "user.name=test", "-c", "user.email="
    for command in ["init"], ["add", "."], ["commit", "-m", "All"]:
        run(*git, *command)
    check_installation(f"git+{repository.as_uri()}", tmp_path)
