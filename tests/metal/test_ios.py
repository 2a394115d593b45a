"""The library and its plug-ins compile for iOS. CI compiles the same sources for macOS."""

import pytest
from support.apple import check_compiles_for
from support.native import on_x86_linux

pytestmark = [pytest.mark.slow, on_x86_linux]


def test_the_library_compiles_for_ios(tmp_path):
    check_compiles_for("ios.16.0", tmp_path)
