"""How the library fits into ONNX Runtime: its declarations, threads and neighbors."""

import re
import sys

import kvx
import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from support.onnx_gqa import make_feeds, make_gqa, with_heads
from support.onnx_model import assert_near, group_query_attention
from support.onnx_nodes import INPUTS, load, make_model, normal, since, wrap_nodes
from support.paths import ROOT, TESTS
from support.programs import need_program, run, run_python

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
# This hands ONNX Runtime on to the plug-in under another release's number.
DISGUISE = """
#include <dlfcn.h>
struct Base { void* get_api; const char* (*get_release)(void); };
static const char* release(void) { return RELEASE; }
void* RegisterCustomOps(void* options, const struct Base* base) {
  struct Base disguised = {base->get_api, release};
  void* (*entry)(void*, struct Base*) = dlsym(dlopen(PLUGIN, RTLD_NOW), "RegisterCustomOps");
  return entry(options, &disguised);
}
"""


def nodes_that_kvx_runs(capfd, model, feeds, **options):
    load(model, verbose=True, **options).run(None, feeds)
    return re.findall(r"kvx ran (\w+ '\w*')", capfd.readouterr().err)


def test_a_verbose_log_names_each_node_that_kvx_runs(capfd):
    feeds = make_feeds(1, [3], 4)
    assert nodes_that_kvx_runs(capfd, make_gqa(feeds), feeds) == ["GroupQueryAttention 'layer'"]
    assert nodes_that_kvx_runs(capfd, make_gqa(feeds), feeds, stock=True) == []
    load(make_gqa(feeds)).run(None, feeds)
    assert capfd.readouterr().err == ""


@since(23)
def test_other_operators_of_both_domains_stay_stock(capfd):
    random = np.random.default_rng(0)
    shapes = {"x": (1, 5, 16), "weights": (16, 48), "bias": (48,)}
    feeds = {name: normal(random, np.float32, *shape) / 4 for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Attention", list(feeds), ["a"], domain="com.microsoft", num_heads=2),
        helper.make_node("Gelu", ["a"], ["b"]),
        helper.make_node("Attention", ["b"] * 3, ["c"], "ours", q_num_heads=2, kv_num_heads=2),
        helper.make_node("QuickGelu", ["c"], ["y"], domain="com.microsoft"),
    ]
    model = wrap_nodes(nodes, feeds, ["y"], 23)
    assert nodes_that_kvx_runs(capfd, model, feeds) == ["Attention 'ours'"]
    assert_near(load(model).run(None, feeds)[0], load(model, stock=True).run(None, feeds)[0])


@since(32)
def test_attention_of_opset_25_stays_stock(capfd):
    feeds = dict.fromkeys("QKV", np.ones((1, 2, 3, 8), np.float32))
    model = make_model("Attention", feeds, ["Y"], 25, left_window_size=1)
    assert nodes_that_kvx_runs(capfd, model, feeds) == []


def test_the_real_schema_still_checks_nodes_and_infers_types():
    feeds = make_feeds(1, [3], 4, dtype=np.float16)
    assert {output.type for output in load(make_gqa(feeds)).get_outputs()} == {"tensor(float16)"}
    with pytest.raises(Exception, match="Unrecognized attribute: unheard_of"):
        load(make_gqa(feeds, unheard_of=1))


def test_group_query_attention_has_nothing_that_the_library_overlooks():
    (schema,) = (x for x in get_all_operator_schema() if x.name == "GroupQueryAttention")
    sources = "".join(path.read_text() for path in (ROOT / "src/hosts/onnxruntime").glob("*.cpp"))
    unread = {name for name in schema.attributes if f'"{name}"' not in sources}
    # These only matter with the norms' weights, which are refused.
    assert unread <= {"qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"}
    assert [x.name for x in schema.inputs] == INPUTS[schema.name][: len(schema.inputs)]


@ON_LINUX
def test_kvx_starts_no_threads_of_its_own():
    started = run_python(
        """
        import os
        from support.onnx_gqa import make_feeds, make_gqa
        from support.onnx_nodes import load

        feeds = make_feeds(300, [600], 600, extras=["rotary"])
        session = load(make_gqa(feeds))
        before = set(os.listdir("/proc/self/task"))
        session.run(None, feeds)
        print(len(set(os.listdir("/proc/self/task")) - before))
        """,
        cwd=TESTS,
    )
    assert started == "0"


def disguised_as(release, folder):
    source = folder / "disguise.c"
    source.write_text(DISGUISE)
    library = folder / f"disguise-{release}.so"
    macros = f'-DRELEASE="{release}"', f'-DPLUGIN="{kvx.get_plugin("onnxruntime")}"'
    run(need_program("cc", "gcc"), "-shared", "-fPIC", *macros, source, "-o", library, "-ldl")
    return library


@pytest.mark.parametrize("release", ["1.19.2", "1.99.0", "2.0.0"])
def test_an_unknown_release_stays_stock_and_says_why(release, tmp_path, capfd):
    feeds = make_feeds(1, [3], 4)
    session = load(make_gqa(feeds), verbose=True, library=disguised_as(release, tmp_path))
    assert_near(session.run(None, feeds)[0], group_query_attention(feeds, **with_heads(feeds))[0])
    log = capfd.readouterr().err
    assert f"kvx: attention stays stock, as ONNX Runtime {release} is not 1.20 to" in log
    assert "kvx ran" not in log


def test_a_newer_release_can_be_tried(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("KVX_ONNXRUNTIME_TRY", "1")
    feeds = make_feeds(1, [3], 4)
    library = disguised_as("1.99.0", tmp_path)
    assert nodes_that_kvx_runs(capfd, make_gqa(feeds), feeds, library=library)


@pytest.mark.ci
def test_the_declarations_match_the_real_header():
    prefix = ROOT / "build" / "onnxruntime-cpp"
    headers = prefix / "include/onnxruntime/core/session"
    if not headers.exists():
        micromamba = need_program("micromamba", "micromamba")
        options = "--quiet", "--yes", "--no-deps", "--channel", "conda-forge", "--prefix", prefix
        run(micromamba, "create", *options, "onnxruntime-cpp=1.24.2=*cpu")
    declared = (ROOT / "src/hosts/onnxruntime/abi.h").read_text()
    entries = re.findall(r"(\w+)\{\s*\d+\};", declared)
    assert len(entries) == declared.count("inline constexpr") - 1  # The version is no entry.
    listed = " ".join(f"CHECK_ENTRY({entry});" for entry in entries)
    source = TESTS / "hosts" / "onnxruntime_abi.cpp"
    includes = f"-I{ROOT / 'src'}", f"-I{headers}"
    compiler = need_program("c++", "g++")
    run(compiler, "-std=c++20", "-fsyntax-only", *includes, f"-DCHECK_ENTRIES={listed}", source)
