"""kvx's steps as nodes of MLX's graph."""

import contextlib
import copy
import gc
import io
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import kvx
import mlx.core as mx
import numpy as np
import pytest
from kvx.mlx_lm import _primitive, make_prompt_cache
from mlx_lm.generate import BatchGenerator, speculative_generate_step
from mlx_lm.models import cache as own
from support.programs import run_python
from support.tiny_mlx import assert_same_generation, generate, prompt, tiny

FUSED = ["llama", "qwen3", "gemma3_text", "gpt_oss"]


def is_lazy(array):
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "->" in graph.getvalue()


@pytest.fixture
def passes(monkeypatch):
    """Returns a function that watches a model, and the list of what its passes with kvx show."""
    was_lazy = []
    waits = []
    for name in "eval", "synchronize":
        call = getattr(mx, name)
        monkeypatch.setattr(mx, name, lambda *x, call=call: (waits.append(x), call(*x))[1])

    def watch(model):
        forward = type(model).__call__

        def watched(self, inputs, cache=None, **options):
            # Evaluating any array of the pass would evaluate this one first.
            inputs = inputs + 0
            waits.clear()
            logits = forward(self, inputs, cache=cache, **options)
            if isinstance(cache[0], kvx.mlx_lm._layers.Layer):
                was_lazy.append(is_lazy(inputs) and not waits)
            return logits

        make_prompt_cache(model)  # It traces the model first.
        monkeypatch.setattr(type(model), "__call__", watched)
        return was_lazy

    return watch


@pytest.mark.parametrize("name", [*FUSED, "lfm2"])
def test_plain_generation_evaluates_nothing_in_a_pass(passes, name):
    model = tiny(name)
    cache = make_prompt_cache(model)
    was_lazy = passes(model)
    assert_same_generation(model, cache, prompt(), prefill_step_size=8)
    assert name == "lfm2" or (len(was_lazy) > 20 and all(was_lazy))


def test_a_long_answer_evaluates_nothing_in_a_pass(passes):
    model = tiny("llama")
    cache = make_prompt_cache(model, format="kv4")
    was_lazy = passes(model)
    generate(model, prompt(), 600, prompt_cache=cache)
    assert len(was_lazy) > 600 and all(was_lazy)


@pytest.mark.parametrize("name", FUSED)
def test_batched_generation_evaluates_nothing_in_a_pass(passes, name):
    model = tiny(name)
    prompts = [prompt(length, length) for length in (30, 3, 17)]
    expected = [generate(model, tokens, 12)[0] for tokens in prompts]
    caches = [make_prompt_cache(model) for _ in prompts]
    was_lazy = passes(model)
    batch = BatchGenerator(model, prefill_step_size=7)
    answers = {uid: [] for uid in batch.insert(prompts, [12] * 3, caches=caches)}
    while responses := batch.next_generated():
        for response in responses:
            answers[response.uid].append(response.token)
    batch.close()
    assert list(answers.values()) == expected
    assert len(was_lazy) > 12 and all(was_lazy)


@pytest.mark.parametrize("draft_seed", [0, 1])
def test_drafted_generation_evaluates_nothing_in_a_pass(passes, draft_seed):
    model, draft = tiny("llama"), tiny("llama", draft_seed)
    expected = generate(model, prompt(), 30)[0]
    cache = make_prompt_cache(model) + make_prompt_cache(draft)
    was_lazy = passes(model)
    steps = speculative_generate_step(
        mx.array(prompt()), model, draft, max_tokens=30, num_draft_tokens=4, prompt_cache=cache
    )
    assert [token for token, *_ in steps] == expected
    assert len(was_lazy) > 30 and all(was_lazy)


def test_the_watch_sees_the_direct_path(passes, monkeypatch):
    model = tiny("llama")
    cache = make_prompt_cache(model)
    monkeypatch.setattr(cache[0]._batch.model_cache.graph, "primitive", None)
    was_lazy = passes(model)
    assert_same_generation(model, cache, prompt())
    assert was_lazy and not any(was_lazy)


def fed_lazily(tokens, make_cache=make_prompt_cache, **options):
    """A model, and a cache whose passes were all dropped unevaluated."""
    model = tiny("llama")
    cache = make_cache(model, **options)
    for start in range(0, len(tokens), 7):
        model(mx.array([tokens[start : start + 7]]), cache=cache)
    gc.collect()
    assert is_lazy(cache[0].state[1])
    return model, cache


def test_passes_that_were_dropped_still_count():
    model, cache = fed_lazily(prompt()[:18])
    assert cache[1].offset == 18
    assert_same_generation(model, cache, prompt(), fed=18)


@pytest.mark.parametrize("use", ["trim", "copy", "save", "publish", "stats"])
def test_edits_reads_and_saves_finish_what_is_pending(use, tmp_path):
    tokens = prompt(40)
    model, cache = fed_lazily(tokens[:35], lambda model: kvx.mlx_lm.match(model, tokens, salt=use))
    fed = 35
    if use == "trim":
        fed -= own.trim_prompt_cache(cache, 5)
    elif use == "copy":
        cache = copy.deepcopy(cache)
    elif use == "save":
        kvx.mlx_lm.save(model, cache, tmp_path / "x", tokens[:35])
        cache = kvx.mlx_lm.load(model, tmp_path / "x")
    elif use == "publish":
        kvx.mlx_lm.publish(cache, tokens[:35])
        cache, fed = kvx.mlx_lm.match(model, tokens, salt=use), 32
    else:
        assert cache[0].stats().used_bytes > 0 and cache[0].nbytes > 0
    assert cache[0].offset == fed
    assert_same_generation(model, cache, tokens, fed=fed)


def test_results_may_be_evaluated_in_any_order_and_after_their_cache_is_gone():
    model = tiny("llama")
    results = []
    for cache in make_prompt_cache(model), own.make_prompt_cache(model):
        logits = [model(mx.array([prompt(5, seed)]), cache=cache) for seed in range(4)]
        del cache
        gc.collect()
        results.append([np.array(logits[i]) for i in (1, 3, 0, 2)])
    np.testing.assert_allclose(*results, atol=5e-4)


def test_a_dropped_graph_frees_its_blocks():
    model, cache = fed_lazily(prompt(), block_size=4)
    other = make_prompt_cache(model, block_size=4)
    del cache
    gc.collect()
    assert other[0].stats().used_bytes == 0


def failing(tokens):
    """Ids that MLX fails to evaluate, as a matrix has no inverse."""
    inverse = mx.linalg.inv(mx.zeros((2, 2)), stream=mx.cpu)
    return mx.array([tokens]) + (inverse.sum() * 0).astype(mx.int32)


@pytest.mark.parametrize("is_evaluated", [False, True])
@pytest.mark.parametrize("further", [0, 2])
def test_a_graph_that_fails_leaves_the_cache_usable(is_evaluated, further):
    model = tiny("llama")
    cache = make_prompt_cache(model)
    mx.eval(model(mx.array([prompt()[:10]]), cache=cache))
    logits = model(failing([5, 6, 7]), cache=cache)
    if is_evaluated:
        with pytest.raises(RuntimeError, match="LU factorization"):
            mx.eval(logits)
    assert cache[0].offset == 13
    assert own.trim_prompt_cache(cache, 3 + further) == 3 + further
    assert cache[0].offset == 10 - further
    assert_same_generation(model, cache, prompt(), fed=10 - further)
    assert cache[0]._batch.origins[0].ids.first(21).tolist() == prompt()


def test_a_cache_that_lacks_the_tokens_of_a_failed_pass_is_refused():
    model = tiny("llama")
    cache = make_prompt_cache(model)
    model(failing([5, 6, 7]), cache=cache)
    for refused in copy.deepcopy(cache), cache:
        with pytest.raises(ValueError, match=r"failed when MLX evaluated it.*trim_prompt_cache"):
            model(mx.array([[1]]), cache=refused)
    own.trim_prompt_cache(cache, 0)
    assert_same_generation(model, cache, prompt())


def test_a_failure_that_no_one_has_read_does_not_reach_the_next_pass():
    model = tiny("llama")
    cache = make_prompt_cache(model)
    with contextlib.suppress(RuntimeError):
        mx.async_eval(model(failing([5, 6, 7]), cache=cache))
    own.trim_prompt_cache(cache, 3)
    assert_same_generation(model, cache, prompt())


def test_another_thread_cannot_spoil_pending_steps():
    model, cache = fed_lazily(prompt()[:18])
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: (cache[0].stats(), cache[0].nbytes)).result()
        with pytest.raises(RuntimeError, match="only another thread can evaluate"):
            other.submit(own.trim_prompt_cache, cache, 1).result()
        mx.eval([layer.state for layer in cache])
        other.submit(assert_same_generation, model, cache, prompt(), 18).result()


def test_a_spilled_cache_takes_whole_passes_at_once(tmp_path):
    model = tiny("llama")
    cache = make_prompt_cache(model, memory_limit="20 kb", spill_dir=tmp_path)
    for tokens in prompt(90), [3]:
        model(mx.array([tokens]), cache=cache)
        assert len(cache[0].state) == 1


def test_a_full_cache_raises_in_the_pass_that_does_not_fit():
    model, cache = fed_lazily(prompt()[:14], memory_limit="200 kb")
    with pytest.raises(kvx.CacheFullError):
        model(mx.array([prompt(300, seed=2)]), cache=cache)
    own.trim_prompt_cache(cache, 0)
    assert_same_generation(model, cache, prompt(), fed=14)


def test_threads_generate_side_by_side():
    def work(index):
        results[index] = generate(model, prompt(), prompt_cache=make_prompt_cache(model))[0]

    model = tiny("llama")
    mx.eval(model.parameters())
    results = [None] * 3
    threads = [threading.Thread(target=work, args=[i]) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [generate(model, prompt())[0]] * 3


def test_a_process_may_end_with_steps_pending_or_running():
    source = f"""
        import sys; sys.path.append({os.path.dirname(os.path.dirname(__file__))!r})
        import kvx, mlx.core as mx
        from support.tiny_mlx import prompt, tiny
        model = tiny("llama")
        caches = [kvx.mlx_lm.make_prompt_cache(model) for _ in range(2)]
        logits = [model(mx.array([prompt(900)]), cache=cache) for cache in caches]
        mx.async_eval(logits[0])
        print("done")
    """
    assert run_python(source) == "done"


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    """Nothing is built or loaded. Returns a function that generates, and gives the warnings."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    _primitive.load_primitive.cache_clear()

    def generate_twice():
        model = copy.deepcopy(tiny("llama"))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for format in "float32", None:
                assert_same_generation(model, make_prompt_cache(model, format=format), prompt())
        return [str(warning.message) for warning in caught]

    yield generate_twice
    _primitive.load_primitive.cache_clear()


def write_program(path, source):
    path.write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (None, "is not found. Install it, or set CXX"),
        ("echo 'x.h:1: error: no such member' >&2; exit 1", "the compiler failed: x.h:1: error"),
        ('for last; do :; done; echo junk >"$last"', "its test failed"),
    ],
)
def test_without_a_working_build_steps_run_at_once(
    first_use, monkeypatch, tmp_path, compiler, reason
):
    if compiler:
        write_program(tmp_path / "c++", compiler)
    monkeypatch.setenv("CXX", str(tmp_path / "c++"))
    (warning,) = first_use()
    assert "each layer waits for MLX" in warning and reason in warning
    assert not list(tmp_path.rglob("*.so"))


def test_apples_stub_of_a_compiler_is_never_run(monkeypatch, tmp_path):
    write_program(tmp_path / "xcode-select", "echo 'error: no developer directory' >&2; exit 2")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(_primitive._UnusableError, match="xcode-select --install"):
        _primitive._find_compiler()
    write_program(tmp_path / "xcode-select", "echo /Library/Developer")
    assert _primitive._find_compiler() == ["c++"]


def test_a_primitive_that_gives_wrong_results_is_not_used(first_use, monkeypatch):
    add_step = _primitive.Primitive.add_step

    def with_other_keys(self, step, inputs, *others):
        return add_step(self, step, inputs | {"k": -inputs["k"]}, *others)

    monkeypatch.undo()  # The library that is already built will do.
    monkeypatch.setattr(_primitive.Primitive, "add_step", with_other_keys)
    (warning,) = first_use()
    assert "its test gave wrong results on cpu" in warning
