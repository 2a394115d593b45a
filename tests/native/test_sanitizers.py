"""The C and C++ tests under ASan, UBSan and TSan."""

import pytest
from support.native import build, on_x86_linux
from support.programs import need_program, run

pytestmark = [pytest.mark.ci, on_x86_linux]


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_sanitizers(sanitizers):
    flags = f"FLAGS=-O1 -fsanitize={sanitizers} -fno-sanitize-recover=all"
    options = "-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_C_{flags}", f"-DCMAKE_CXX_{flags}"
    # TSan has a thread of its own that never rests, and the failure tests have none to race.
    names = ["kvx_tests"] + ["kvx_c_tests", "kvx_failure_tests"] * (sanitizers != "thread")
    programs = build(sanitizers.partition(",")[0], *options, target=" ".join(names))
    # Older sanitizers cannot cope with the address randomization of newer kernels.
    fixed_addresses = need_program("setarch", "util-linux"), "--addr-no-randomize"
    for program in names:
        assert "ok" in run(*fixed_addresses, programs / program)
