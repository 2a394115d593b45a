"""The library and its plug-ins compile and link for iOS. CI does the same for macOS."""

import pytest
from support import apple
from support.native import on_x86_linux

pytestmark = [pytest.mark.slow, on_x86_linux]


def test_the_library_links_for_ios_beside_a_host_with_metal_cpp(tmp_path):
    objects = apple.compile_library("ios.16.0", tmp_path)
    apple.check_links_beside_metal_cpp("ios.16.0", tmp_path, objects)
