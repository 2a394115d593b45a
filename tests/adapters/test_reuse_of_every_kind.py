"""match, publish, save and load for windows, hybrids, shared layers, latents and images."""

import json

import kvx
import numpy as np
import pytest
import torch
from golden.make_states import MODEL_ID, numbers
from kvx.transformers import Cache, load, match, publish, save
from support import pool_models, tiny_mlx, tiny_models
from support.paths import ROOT
from support.pool_models import MEDIA_KINDS, TEXT_KINDS, ids, media_inputs, picture
from support.programs import run_python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def build(kind):
    # Only a pool chooses the attention by itself.
    if kind == "gpt_oss":
        return tiny_models.tiny(kind, attn_implementation="kvx")
    return pool_models.build(kind)


def cat(*parts):
    return torch.cat(parts, 1)


def answer(model, tokens, **options):
    mask = torch.ones_like(tokens)
    return model.generate(tokens, attention_mask=mask, max_new_tokens=6, **options)[0, -6:].tolist()


@pytest.mark.parametrize("kind", TEXT_KINDS)
def test_a_next_turn_goes_on_from_a_published_answer(kind):
    model = build(kind)
    cache = match(model, ids(40), salt="turns")
    first = model.generate(ids(40), cache=cache, max_new_tokens=11)
    publish(cache, first)
    second = cat(first, ids(9, 2))
    cache = match(model, second, salt="turns")
    assert cache.get_seq_length() >= 48
    tiny_models.assert_same_generation(
        model, cache, input_ids=second, attention_mask=torch.ones_like(second), max_new_tokens=6
    )


@pytest.mark.parametrize("kind", ["gemma3_text", "gemma4_text"])
def test_a_document_hits_however_long_the_answer_was(kind):
    model, reused = build(kind), []
    for question in range(3):
        tokens = cat(ids(320), ids(150, 1 + question))
        cache = match(model, tokens, salt="document")
        reused.append(cache.get_seq_length())
        result = model.generate(tokens, cache=cache, max_new_tokens=120)
        publish(cache, result)
    assert reused == [0, 0, 320] and torch.equal(result, model.generate(tokens, max_new_tokens=120))
    assert match(model, cat(tokens[:, :-20], ids(9)), salt="document").get_seq_length() == 448


def test_an_mlx_document_hits_however_long_the_answer_was():
    model, document = tiny_mlx.tiny("gemma3_text"), tiny_mlx.prompt(320)
    tokens = document + tiny_mlx.prompt(20, 2)
    cache = kvx.mlx_lm.match(model, tokens, salt="document")
    kvx.mlx_lm.publish(cache, tokens + tiny_mlx.generate(model, tokens, 120, prompt_cache=cache)[0])
    tokens = document + tiny_mlx.prompt(20, 3)
    cache = kvx.mlx_lm.match(model, tokens, salt="document")
    assert cache[0].offset == 320
    tiny_mlx.assert_same_generation(model, cache, tokens, fed=320)


def test_the_windows_that_wait_for_publish_give_way_to_an_answer():
    model = build("gemma3_text")
    # That is room for both layers of the prompt, or for one layer of the prompt and the answer.
    cache = match(model, ids(320), memory_limit=2 * 336 * 512)
    result = model.generate(ids(320), cache=cache, max_new_tokens=150)
    assert torch.equal(result, model.generate(ids(320), max_new_tokens=150))


def test_a_hybrid_warns_if_only_its_prompt_is_published():
    model = build("lfm2")
    cache = match(model, ids(40), salt="prompt")
    model.generate(ids(40), cache=cache, max_new_tokens=5)
    with pytest.warns(RuntimeWarning, match="recurrent states are of all 44"):
        publish(cache, ids(40))
    assert match(model, ids(40), salt="prompt").get_seq_length() == 0


def test_an_image_keeps_its_positions_after_another_request():
    model, tokens = build("qwen2_vl"), cat(ids(3), picture(), ids(49, 1))
    cache = match(model, tokens, salt="picture")
    expected = answer(model, tokens, cache=cache, **media_inputs("qwen2_vl", tokens, [0]))
    publish(cache, tokens)
    for held in cache, match(model, tokens, salt="picture"):
        answer(model, ids(10))
        assert held.get_seq_length() >= 64 and answer(model, tokens, cache=held) == expected


@torch.no_grad()
def test_a_snapshot_of_each_kind_goes_on_in_another_process(tmp_path):
    expected = {}
    for kind in *TEXT_KINDS, *MEDIA_KINDS:
        model, tokens = build(kind), cat(ids(3), picture(), ids(29, 1))
        media = media_inputs(kind, tokens, [0]) if kind in MEDIA_KINDS else {}
        expected[kind] = answer(model, tokens, **media)
        cache, held = Cache(model.config), tokens[:, :43]
        model(held, cache=cache, **media_inputs(kind, held, [0]) if media else {})
        save(model, cache, tmp_path / kind, held)
    source = f"""
        import json, sys
        sys.path[:0] = {str(ROOT / "tests")!r}, {str(ROOT / "tests/adapters")!r}
        from test_reuse_of_every_kind import *
        answers, tokens = {{}}, cat(ids(3), picture(), ids(29, 1))
        for kind in {list(expected)}:
            cache = load(build(kind), {str(tmp_path)!r} + "/" + kind)
            fed = []
            embeddings = build(kind).get_input_embeddings()
            embeddings.register_forward_pre_hook(lambda _, x: fed.append(x[0]))
            answers[kind] = answer(build(kind), tokens, cache=cache)
            assert fed[0].numel() == 7, kind
        print(json.dumps(answers))
    """
    assert json.loads(run_python(source, timeout=300).splitlines()[-1]) == expected


def test_the_states_of_one_host_are_refused_by_the_other(tmp_path):
    model = tiny_models.built("lfm2", tiny_models.CONFIGS["lfm2"] | {"head_dim": 16})
    cache = Cache(model.config, model_id="lfm2")
    model.generate(ids(20), cache=cache, max_new_tokens=1)
    save(model, cache, tmp_path / "x")
    assert kvx.inspect(tmp_path / "x").metadata["kvx_snapshot"] == "2"
    with pytest.raises(kvx.SnapshotError, match=r"not mlx-lm's\. Load it with transformers"):
        kvx.mlx_lm.load(tiny_mlx.tiny("lfm2"), tmp_path / "x", model_id="lfm2")


def test_damage_to_a_state_is_found(tmp_path):
    model, path = build("lfm2"), tmp_path / "x"
    cache = Cache(model.config)
    model.generate(ids(20), cache=cache, max_new_tokens=1)
    save(model, cache, path)
    damaged = bytearray(path.read_bytes())
    damaged[-1] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(kvx.SnapshotError, match="state"):
        load(model, path)


def test_the_golden_snapshots_with_states_load():
    folder = ROOT / "tests/golden/2"
    model = tiny_models.tiny("qwen3_5_text")
    recurrent, attention = load(
        model, folder / "transformers.safetensors", model_id=MODEL_ID
    ).layers
    np.testing.assert_array_equal(recurrent.conv_states[0], numbers(1, 96, 4))
    np.testing.assert_array_equal(recurrent.recurrent_states[0], numbers(1, 2, 16, 16))
    assert attention.get_seq_length() == 3

    cache = kvx.mlx_lm.load(tiny_mlx.tiny("lfm2"), folder / "mlx_lm.safetensors", model_id=MODEL_ID)
    np.testing.assert_array_equal(cache[0][0], numbers(1, 2, 64))
    (sequence,) = cache[1]._batch.sequences
    np.testing.assert_array_equal(sequence.read(0), numbers(2, 2, 3, 16).swapaxes(1, 2))
