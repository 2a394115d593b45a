"""Snapshots and prefixes through the transformers and mlx-lm adapters."""

import copy
import gc
import weakref

import kvx
import mlx.core as mx
import mlx_lm.utils
import peft
import pytest
import torch
import transformers
from kvx.transformers import load, match, model_id, publish, save
from mlx_lm.tuner.lora import LoRALinear
from support import every_mlx_model, every_model, tiny_mlx
from support.tiny_models import CONFIGS, assert_same_generation, prompt, tiny

PROMPT = prompt(length=70)["input_ids"]


def fresh(name="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate(model, cache, tokens, **options):
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return assert_same_generation(model, cache, **inputs, **options)[0]


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "gemma3_text"])
@pytest.mark.parametrize("through_a_store", [False, True])
def test_a_matched_cache_generates_the_same_tokens(name, through_a_store, tmp_path):
    model, options = fresh(name), {"prefix_store": tmp_path} if through_a_store else {}
    cache = match(model, PROMPT, **options)
    assert cache.get_seq_length() == 0
    answered = generate(model, cache, PROMPT)
    publish(cache, answered)
    model = fresh(name) if through_a_store else model
    second_turn = torch.cat([answered, PROMPT[:, :5]], 1)
    for tokens, length in (second_turn, 80), (PROMPT, 64), (PROMPT[:, :64], 63):
        cache = match(model, tokens, **options)
        assert cache.get_seq_length() == length
        generate(model, cache, tokens)
    assert match(model, PROMPT, salt="other", **options).get_seq_length() == 0


def test_latent_attention_matches():
    model = fresh("deepseek_v3")
    publish(cache := match(model, PROMPT), generate(model, cache, PROMPT))
    cache = match(model, PROMPT)
    assert cache.get_seq_length() == 64
    generate(model, cache, PROMPT)


def test_stores_that_differ_only_in_their_secrets_are_kept_apart():
    stores = [kvx.PrefixStore(f"valkey://127.0.0.1:1?db={db}") for db in (1, 1, 2)]
    first, same, other = (
        match(tiny("llama"), [], prefix_store=x)._batch.model_cache.cache for x in stores
    )
    assert first is same is not other


def test_a_prompt_of_one_token_or_none():
    assert [match(tiny("llama"), ids, block_size=1).get_seq_length() for ids in ([], [5])] == [0, 0]


def test_the_id_follows_the_weights_the_rope_and_the_adapters():
    def edited(change):
        model = fresh()
        with torch.no_grad():
            change(model)
        return model

    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}
    lora = peft.get_peft_model(fresh(), peft.LoraConfig(init_lora_weights=False))
    ids = [
        model_id(model)
        for model in (
            fresh(),
            fresh(rope_theta=5e5),
            fresh(rope_parameters=rope),
            fresh(rms_norm_eps=1e-3),
            fresh(hidden_act="gelu"),
            edited(lambda model: model.model.rotary_emb.to(torch.bfloat16)),
            edited(lambda model: model.model.embed_tokens.weight.data[77, 3:4].add_(1e-6)),
            edited(lambda model: model.model.rotary_emb.inv_freq.mul_(2)),
            lora,
        )
    ]
    with lora.disable_adapter():
        ids.append(model_id(lora))
    lora.base_model.model.model.layers[0].self_attn.v_proj.scale_layer(0.5)
    ids.append(model_id(lora))
    assert len(set(ids)) == len(ids) and model_id(fresh()) == ids[0]

    rounded = edited(lambda model: [x.copy_(x.bfloat16()) for x in model.parameters()])
    narrow = copy.deepcopy(rounded)
    for weight in narrow.parameters():
        weight.data = weight.data.bfloat16()
    assert model_id(narrow) == model_id(rounded)


def test_changed_weights_miss_and_the_memory_goes_with_the_model():
    model = fresh()
    publish(cache := match(model, PROMPT), generate(model, cache, PROMPT))
    model.model.layers[0].self_attn.k_proj.weight.data[0, 0] += 1
    cache = match(model, PROMPT)
    assert cache.get_seq_length() == 0
    shared = weakref.ref(cache._batch.model_cache.cache)
    del model, cache
    gc.collect()
    assert shared() is None


def test_rope_that_depends_on_the_length_is_not_reused_past_its_threshold():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    model = fresh(rope_parameters=rope, max_position_embeddings=50)
    model(PROMPT[:, :40], cache=(cache := match(model, PROMPT[:, :40])))
    publish(cache, PROMPT[:, :40])
    assert [match(model, PROMPT[:, :n]).get_seq_length() for n in (50, 51)] == [32, 0]
    before = model_id(model)
    model(PROMPT, cache=(cache := match(model, PROMPT)))
    cache.crop(-22)
    publish(cache, PROMPT[:, :48])
    assert model_id(model) == before and match(model, PROMPT[:, :50]).get_seq_length() == 32


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_save_and_load(name, tmp_path):
    model, path = tiny(name), tmp_path / "a"
    answered = generate(model, cache := kvx.transformers.Cache(model.config), PROMPT)
    save(model, cache, path, answered)
    assert kvx.inspect(path).tokens == answered[0, :-1].tolist()
    generate(model, load(model, path), answered)
    with pytest.raises(kvx.SnapshotError, match="its model_id is"):
        load(fresh(name, rms_norm_eps=0.1), path)
    with pytest.raises(kvx.SnapshotError, match="its key_format is 'float32'"):
        load(model, path, format="int8")
    model(PROMPT, cache=(small := kvx.transformers.Cache(model.config, value_format="q8_0")))
    save(model, small, path)
    assert load(model, path)._batch.model_cache.cache.buffers(1).value_format == "q8_0"


def test_what_cannot_be_stored_says_so(tmp_path):
    model = tiny("llama")
    model(PROMPT, cache=(plain := kvx.transformers.Cache(model.config)))
    model(**prompt(padded=True), cache=(batch := match(model, [])))
    for call, error, message in [
        (lambda: publish(plain, PROMPT), ValueError, "must come from match"),
        (lambda: publish(batch, PROMPT), ValueError, "holds 3 sequences"),
        (lambda: save(model, batch, tmp_path / "a"), ValueError, "holds 3 sequences"),
        (lambda: match(every_model.build("kolibri1_1"), PROMPT), ValueError, "also has .* states"),
        (lambda: match(model.config, PROMPT), TypeError, "Pass the model"),
        (lambda: publish(transformers.DynamicCache(), PROMPT), TypeError, "DynamicCache"),
        (
            lambda: kvx.mlx_lm.match(every_mlx_model.build("llama4"), [1]),
            ValueError,
            "also has .* states",
        ),
        (lambda: kvx.mlx_lm.publish([], [1]), TypeError, "prompt cache from kvx.mlx_lm"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_mlx_matches(name):
    model, tokens = tiny_mlx.tiny(name, seed=7), tiny_mlx.prompt(70)
    for held in 0, 64:
        cache = kvx.mlx_lm.match(model, tokens)
        assert cache[0].offset == held
        answer = tiny_mlx.assert_same_generation(model, cache, tokens, fed=held)
        kvx.mlx_lm.publish(cache, tokens + answer)
    assert kvx.mlx_lm.match(tiny_mlx.tiny(name, seed=8), tokens)[0].offset == 0


def test_the_mlx_id_follows_adapters_and_rope():
    model = copy.deepcopy(tiny_mlx.tiny("llama"))
    ids, attention = [kvx.mlx_lm.model_id(model)], model.layers[0].self_attn
    for change in [
        lambda: setattr(attention, "k_proj", LoRALinear.from_base(attention.k_proj)),
        lambda: setattr(attention.k_proj, "scale", 3.0),
        lambda: setattr(attention.k_proj, "lora_b", mx.ones_like(attention.k_proj.lora_b)),
        lambda: setattr(model.args, "rope_theta", 5e5),
    ]:
        change()
        ids.append(kvx.mlx_lm.model_id(model))
    assert len(set(ids)) == 5


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_snapshot_from_one_framework_continues_in_the_other(name, tmp_path):
    model, path = fresh(name, tie_word_embeddings=name == "llama"), tmp_path / "snapshot"
    model.save_pretrained(tmp_path)
    twin, _ = mlx_lm.utils.load_model(tmp_path, model_config={"rope_theta": 10000.0})
    assert kvx.mlx_lm.model_id(twin) == model_id(model)
    expected = model.generate(PROMPT, max_new_tokens=30)[0].tolist()

    model(PROMPT[:, :60], cache=(cache := kvx.transformers.Cache(model.config)))
    save(model, cache, path)
    there = kvx.mlx_lm.load(twin, path)
    assert tiny_mlx.generate(twin, expected[60:70], 10, prompt_cache=there)[0] == expected[70:80]
    kvx.mlx_lm.save(twin, there, path, expected[:80])
    back = model.generate(torch.tensor([expected[:81]]), cache=load(model, path), max_new_tokens=19)
    assert back[0].tolist() == expected
