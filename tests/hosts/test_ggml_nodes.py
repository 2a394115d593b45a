"""The ggml plug-in against float64, node by node, and the ways in which it steps aside."""

import os

import kvx
import numpy as np
import pytest
from support.ggml_cases import CASES, Case, causal, check_served, noise, run_cases
from support.ggml_releases import PREBUILT_LLAMA, conda_prefix
from support.native import on_x86_linux
from support.programs import run

pytestmark = [pytest.mark.ci, on_x86_linux]
# The prebuilt release has no lists of rows. test_ggml_releases.py runs that case.
NAMES = [name for name, case in CASES.items() if case.rows is None]
PLAIN = Case(causal(3))


@pytest.fixture(scope="module")
def libraries():
    return conda_prefix(PREBUILT_LLAMA) / "lib"


@pytest.fixture(scope="module")
def outcomes(libraries):
    results, said = run_cases(libraries, [CASES[name] for name in NAMES])
    assert said == []
    return dict(zip(NAMES, results, strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_a_node(name, outcomes):
    check_served(CASES[name], outcomes[name])


def test_by_default_a_quantized_cache_meets_rounded_queries(libraries):
    names = [name for name in NAMES if {*CASES[name].types} <= {"q8_0", "q4_0"}]
    outcomes, said = run_cases(libraries, [CASES[name] for name in names], precision="")
    assert said == [] and len(names) > 4
    for name, (status, result, served) in zip(names, outcomes, strict=True):
        expected = CASES[name].expected().ravel()
        error = np.linalg.norm(np.frombuffer(result, "f") - expected) / np.linalg.norm(expected)
        # Rounding to bytes costs about 1%, and the exact kernels less than 0.01%.
        assert (status, served) == (0, 1) and error < 0.03, name
        assert error > 1e-3 or "q8_0" in CASES[name].types, name  # It may stay exact.


def test_with_an_unknown_precision_it_steps_aside(libraries):
    [outcome], said = run_cases(libraries, [PLAIN], precision="rough")
    check_stock(PLAIN, outcome)
    assert len(said) == 1 and "precision 'rough' is unknown" in said[0]


def check_stock(case, outcome):
    """ggml's own kernel has run, within its own error."""
    status, result, served = outcome
    assert (status, served) == (0, 0)
    np.testing.assert_allclose(np.frombuffer(result, "f"), case.expected().ravel(), atol=0.01)


def test_nodes_that_kvx_cannot_serve_stay_ggmls_and_it_says_so_once(libraries):
    declined = [Case(causal(2), ("q5_0", "f16")), Case(causal(2), softcap=-3)]
    (*outcomes, served), said = run_cases(libraries, [*declined, PLAIN])
    for case, outcome in zip(declined, outcomes, strict=True):
        check_stock(case, outcome)
    check_served(PLAIN, served)
    assert len(said) == 1 and "its cache is q5_0" in said[0]


def test_a_mask_that_repeats_over_the_heads_stays_ggmls(libraries):
    [(status, _, served)], said = run_cases(libraries, [Case(noise(1, 2, 3))])
    assert (status, served) == (0, 0) and "its mask has a shape" in said[0]


def altered_ggml(libraries, folder, source, suffix="c"):
    """Returns a folder whose libggml.so is the real one, but for the functions in the source."""
    (path := folder / f"altered.{suffix}").write_text(source)
    real = f"-Wl,--no-as-needed,-rpath,{libraries}", *libraries.glob("libggml*.so.0")
    real = [x for x in real if "blas" not in str(x) and "vulkan" not in str(x)]
    run(
        "cc",
        "-shared",
        "-fPIC",
        path,
        *real,
        f"-L{libraries}",
        "-lstdc++",
        "-o",
        folder / "libggml.so",
    )
    # The loader's list puts its functions ahead of ggml's own, for ggml's own calls too.
    return {"env": os.environ | {"LD_PRELOAD": str(folder / "libggml.so")}}


NEWER = 'const char* ggml_version(void) { return "99.0.0"; }\n'


def test_an_unknown_release_is_served_only_when_asked(libraries, tmp_path):
    options = altered_ggml(libraries, tmp_path, NEWER)
    [outcome], said = run_cases(tmp_path, [PLAIN], **options)
    check_stock(PLAIN, outcome)
    assert len(said) == 1 and "ggml 99.0.0" in said[0] and "kvx run --try" in said[0]

    [outcome], said = run_cases(tmp_path, [PLAIN], env=options["env"] | {"KVX_GGML_TRY": "1"})
    check_served(PLAIN, outcome)
    assert said == []


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("const char* ggml_get_name(const char* node) { return node + 8; }", "its tensors have"),
        ('const char* ggml_type_name(int type) { return "f32"; }', "its types have"),
        ("void ggml_flash_attn_ext_add_sinks(void) {}", "its attention nodes have"),
        (
            "void dequantize_row_q4_0(void* row, float* out, long n) { while (n--) out[n] = 1; }",
            "its attention differs from kvx's for a cache in q4_0",
        ),
    ],
    ids=["tensors", "types", "sources", "kernel"],
)
def test_a_ggml_that_fails_a_check_is_left_alone_even_when_asked(
    source, reason, libraries, tmp_path
):
    options = altered_ggml(libraries, tmp_path, NEWER + source)
    [outcome], said = run_cases(tmp_path, [PLAIN], env=options["env"] | {"KVX_GGML_TRY": "1"})
    check_stock(PLAIN, outcome)
    assert len(said) == 1 and reason in said[0]


def test_an_error_of_kvxs_own_leaves_ggml_alone(libraries):
    [outcome], said = run_cases(libraries, [PLAIN], env=os.environ | {"KVX_ISA": "none"})
    check_stock(PLAIN, outcome)
    assert len(said) == 1 and "KVX_ISA is 'none'" in said[0]


THROWING = """
    #include <dlfcn.h>
    #include <new>
    static bool is_failing = false;
    extern "C" int ggml_backend_graph_compute_async(void*, void*);
    extern "C" int ggml_graph_compute(void* graph, void* plan) {
      if (is_failing) throw std::bad_alloc();
      return ((int (*)(void*, void*))dlsym(RTLD_NEXT, "ggml_graph_compute"))(graph, plan);
    }
    extern "C" int ggml_backend_graph_compute(void* backend, void* graph) {
      is_failing = true;
      try {
        return ggml_backend_graph_compute_async(backend, graph);
      } catch (const std::bad_alloc&) {
        return -77;
      }
    }
"""


def test_an_exception_of_ggmls_reaches_the_program_and_leaves_the_graph_whole(libraries, tmp_path):
    options = altered_ggml(libraries, tmp_path, THROWING, suffix="cpp")
    [(status, _, _)], said = run_cases(tmp_path, [PLAIN], **options)
    assert status == -77 and said == []


def test_the_plugin_brings_no_cpp_runtime_and_exports_only_its_entries():
    plugin = kvx.get_plugin("ggml")
    assert "libstdc++" not in run("readelf", "-d", plugin)
    assert set(run("nm", "-Dj", "--defined-only", plugin).split()) == {
        *("ggml_backend_init", "ggml_backend_score", "kvx_ggml_install", "kvx_ggml_served_nodes")
    }
