"""What a type checker makes of a user's program."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import kvx

# `Query` and `Out` stand for any framework's tensors. mypy reports a `type: ignore` that hides
# nothing, so each of those asserts an error.
PROGRAM = """
from typing import Any

import kvx
import numpy as np
import numpy.typing as npt
from typing_extensions import assert_type

class Query:
    def __dlpack_device__(self) -> tuple[int, int]: return 1, 0

class Out:
    def __dlpack_device__(self) -> tuple[int, int]: return 1, 0

seq: kvx.Sequence
batch: kvx.Batch
plan: kvx.cuda.Plan
array: npt.NDArray[np.float32]
q: Query
out: Out
flag: bool
anything: Any

assert_type(seq.attend(0, array, k=array, v=array), npt.NDArray[np.float32])
assert_type(seq.attend(0, kvx.from_dlpack(array), out=array), npt.NDArray[np.float32])
assert_type(seq.attend(0, q, queue=kvx.Queue()), Query)
assert_type(plan.run(0, q, out=out), Out)
assert_type(kvx.ops.rotate(q), Query)
assert_type(kvx.ops.merge_attention([q, q], [q, q]), tuple[Query, Query])
assert_type(kvx.ops.merge_attention(array, array)[0], npt.NDArray[np.float32])
seq.attend(0, q, counts=[1])  # type: ignore[call-overload]
batch.attend(0, q, blocks=[1])  # type: ignore[call-overload]
"""

FOR_EACH_ATTEND = """
assert_type({call}), Query)
assert_type({call}, return_lse=False, out=None), Query)
assert_type({call}, return_lse=True), tuple[Query, Query])
assert_type({call}, out=out), Out)
assert_type({call}, out=out, return_lse=True), tuple[Out, Query])
{call}, return_lse=flag, out=out if flag else None)
{call}, {every_option})
{call}, scale="large")  # type: ignore[call-overload]
{call}, casual=True)  # type: ignore[call-overload]
"""

ATTEND_CALLS = {
    "seq.attend(0, q": kvx.Sequence.attend,
    "batch.attend(0, q": kvx.Batch.attend,
    "kvx.ops.paged_attention(q, array, array, [[0]], [1]": kvx.ops.paged_attention,
}


def test_attend_returns_the_type_of_its_query_and_takes_every_option(tmp_path):
    program = PROGRAM
    for call, function in ATTEND_CALLS.items():
        parameters = inspect.signature(function).parameters.values()
        options = [f"{x.name}=anything" for x in parameters if x.kind is x.KEYWORD_ONLY]
        program += FOR_EACH_ATTEND.format(call=call, every_option=", ".join(options))
    (tmp_path / "program.py").write_text(program)
    # Reading the frameworks behind the adapters would take mypy minutes.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\n"
        "[mypy-kvx.transformers.*,kvx.mlx_lm.*,fsspec.*,valkey.*]\nfollow_imports = skip\n"
    )
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "program.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(kvx.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
