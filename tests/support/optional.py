"""A pytest plug-in that skips what lacks an optional package, except in CI.

A file that imports one at its top is skipped whole, so a file with other tests too imports it in
the tests that need it.
"""

import os

import pytest

OPTIONAL = {"fsspec", "gguf", "jax", "matplotlib", "mlx", "mlx_lm", "nlohmann_json", "onnx"}
OPTIONAL |= {"onnx_ir", "onnxruntime", "onnxruntime_genai", "peft", "s3fs", "safetensors"}
OPTIONAL |= {"transformers", "tvm_ffi", "valkey", "xxhash"}


def _reason_to_skip(error):
    while error is not None and not os.environ.get("CI"):
        if isinstance(error, ModuleNotFoundError):
            package = (error.name or "").partition(".")[0]
            if package in OPTIONAL:
                return f"needs the package {package}"
        error = error.__cause__
    return None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (reason := _reason_to_skip(report.call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: {reason}")
        del report.call
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if reason := _reason_to_skip(error):
            pytest.skip(reason)
        raise


pytest_runtest_setup = pytest_runtest_call
