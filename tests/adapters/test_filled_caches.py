"""A filled cache gives the tokens that an empty one would, whatever it is fed next."""

import copy

import kvx
import mlx.core as mx
import peft
import pytest
import torch
import transformers
from kvx.transformers import Cache, load, match, publish, save
from support import tiny_mlx
from support.tiny_models import GROUPED, assert_same_generation, built, prompt, tiny

PROMPT = prompt(length=70)["input_ids"]
OTHER = torch.randint(2, 128, (1, 90), generator=torch.manual_seed(5))
NEW = {"max_new_tokens": 6}


def generate(model, cache, tokens, **options):
    options = {"attention_mask": torch.ones_like(tokens), **NEW, **options}
    return assert_same_generation(model, cache, input_ids=tokens, **options)[0]


def first_pass_length(model, cache, tokens, **options):
    """How many tokens `generate` computes before its first new one."""
    lengths = []
    with model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: lengths.append(inputs[0].shape[1])
    ):
        model.generate(tokens, cache=cache, max_new_tokens=1, **options)
    return lengths[0]


@pytest.fixture(params=["generate", "forward", "match", "load", "load without ids"])
def fill(request, tmp_path):
    """Makes a cache that holds the first 48 tokens of the prompt, in each way that a user can."""

    def fill(model):
        start, path = PROMPT[:, :48], tmp_path / "snapshot"
        cache = match(model, start) if request.param == "match" else Cache(model.config)
        if request.param == "generate":
            model.generate(start, cache=cache, max_new_tokens=1)
        else:
            model(start[:, cache.get_seq_length() :], cache=cache)
        if request.param == "match":
            publish(cache, start)
            cache = match(model, PROMPT)
        elif request.param.startswith("load"):
            save(model, cache, path, start if request.param == "load" else None)
            cache = load(model, path)
        assert cache.get_seq_length() == 48
        return cache

    fill.knows_ids = request.param != "load without ids"
    return fill


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_drafts(name, fill):
    model = built(name)
    generate(model, fill(model), PROMPT, prompt_lookup_num_tokens=3)
    generate(model, fill(model), PROMPT, assistant_model=tiny("qwen3"))


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize("length", [48, 47, 1])
def test_nothing_left_to_feed(name, length, fill):
    model = built(name)
    generate(model, fill(model), PROMPT[:, :length])


def test_only_what_is_not_held_is_computed(fill):
    model = built("llama")
    assert first_pass_length(model, fill(model), PROMPT) == 22
    assert first_pass_length(model, fill(model), PROMPT[:, :48]) == 1
    if fill.knows_ids:
        edited = torch.cat([PROMPT[:, :20], OTHER], 1)
        assert first_pass_length(model, fill(model), edited) == 90


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_another_prompt(name, fill):
    model = built(name)
    generate(model, fill(model), OTHER[:, :30])
    if fill.knows_ids:
        generate(model, fill(model), OTHER)
        generate(model, fill(model), torch.cat([PROMPT[:, :20], OTHER], 1))


@pytest.mark.parametrize("name", ["llama", "mistral", "lfm2", "qwen3_5_text"])
def test_an_answer_that_is_regenerated_or_edited(name):
    model, cache = tiny(name), Cache(tiny(name).config, max_rollback=0)
    answered = generate(model, cache, PROMPT, max_new_tokens=70)
    generate(model, cache, torch.cat([answered[:, :137], OTHER[:, :9]], 1))
    generate(model, cache, PROMPT)


@pytest.mark.parametrize(
    ("kind", "first_turn"), [("dynamic", 30), ("dynamic", 55), ("longrope", 30)]
)
def test_a_second_turn_that_rescales_the_rope(kind, first_turn):
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 10000.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
        rope |= {"original_max_position_embeddings": 50}
    model = built("llama", GROUPED | {"rope_parameters": rope, "max_position_embeddings": 50})
    reference = copy.deepcopy(model)  # The frequencies depend on the calls before.
    model(PROMPT[:, :first_turn], cache=(cache := Cache(model.config)))
    generate(model, cache, PROMPT, reference=reference)


def test_the_ids_of_decode_steps_are_known_after_rollbacks_and_in_copies():
    model, cache = tiny("llama"), Cache(tiny("llama").config)
    answered = model.generate(PROMPT[:, :9], cache=cache, max_new_tokens=270)
    cache.crop(-8)
    for token in OTHER[:, :3].split(1, dim=1):
        model(token, cache=cache)
    text = torch.cat([answered[:, :270], OTHER[:, :9]], 1)
    assert first_pass_length(model, copy.deepcopy(cache), text) == 6
    for position in 271, 100:
        text[0, position] ^= 1
        assert first_pass_length(model, cache, text, attention_mask=text >= 0) == 279 - position


def test_a_batch_keeps_what_all_its_rows_agree_on():
    model, inputs = tiny("llama"), prompt(padded=True)
    cache = Cache(model.config)
    generate(model, cache, inputs["input_ids"], attention_mask=inputs["attention_mask"])
    inputs["input_ids"][1, 10] += 1
    generate(model, cache, inputs["input_ids"], attention_mask=inputs["attention_mask"])


def test_the_ids_follow_reordered_rows():
    model, rows = tiny("llama"), torch.cat([PROMPT, OTHER[:, :70]])
    model(rows[:, :60], cache=(cache := Cache(model.config)))
    cache.reorder_cache(torch.tensor([1, 0]))
    assert first_pass_length(model, copy.deepcopy(cache), rows.flip(0)) == 10
    generate(model, cache, rows)


def test_a_prompt_may_leave_out_or_stand_in_for_the_held_tokens(fill):
    model, mask = built("llama"), torch.ones_like(PROMPT)
    expected = model.generate(PROMPT, **NEW)[0, -6:].tolist()
    stand_in = torch.cat([torch.full((1, 48), 9), PROMPT[:, 48:]], 1)
    for tokens in PROMPT[:, 48:], stand_in:
        got = model.generate(tokens, attention_mask=mask, cache=fill(model), **NEW)
        assert got[0, -6:].tolist() == expected


def test_other_weights(fill):
    model = built("llama")
    cache = fill(model)
    model.load_state_dict(built("llama", seed=1).state_dict())
    generate(model, cache, PROMPT)
    generate(built("llama", seed=2), fill(model), PROMPT)


def test_a_copy_of_the_model_keeps_the_tokens(fill):
    model = built("llama")
    assert first_pass_length(copy.deepcopy(model), fill(model), PROMPT) == 22


def test_reused_tokens_give_way_to_padding_positions_and_embeddings():
    model = built("llama")
    publish(cache := match(model, PROMPT), generate(model, cache, PROMPT))
    mask = torch.ones_like(PROMPT)
    mask[:, 20:25] = 0
    generate(model, match(model, PROMPT), PROMPT, attention_mask=mask)
    generate(model, match(model, PROMPT), PROMPT, position_ids=2 * torch.arange(70)[None])
    embeddings = model.get_input_embeddings()(OTHER).detach()
    assert_same_generation(model, match(model, PROMPT), inputs_embeds=embeddings, **NEW)


@pytest.mark.parametrize("is_masked_first", [False, True])
def test_the_same_ids_with_another_mask(is_masked_first):
    model, cache = tiny("llama"), Cache(tiny("llama").config)
    for is_masked in is_masked_first, not is_masked_first:
        mask = torch.ones_like(PROMPT)
        mask[:, 5:20] = not is_masked
        generate(model, cache, PROMPT, attention_mask=mask)
    assert first_pass_length(model, cache, PROMPT, attention_mask=mask) == 1


def test_other_embeddings():
    model, cache = tiny("llama"), Cache(tiny("llama").config)
    for tokens in PROMPT[:, :20], OTHER[:, :40], OTHER[:, :60]:
        embeddings = model.get_input_embeddings()(tokens).detach()
        assert_same_generation(model, cache, inputs_embeds=embeddings, **NEW)
    generate(model, cache, PROMPT)


def test_a_checkpoint_that_has_use_cache_off():
    model = built("llama")
    model.generation_config.use_cache = False
    expected = model.generate(PROMPT, **NEW)
    assert model.generate(PROMPT, cache=Cache(model.config), **NEW).tolist() == expected.tolist()
    with pytest.raises(ValueError, match="use_cache is False, but it has a cache"):
        model.generate(PROMPT, cache=Cache(model.config), use_cache=False, **NEW)


def test_a_second_turn_of_a_model_that_is_not_causal():
    model = built("llama", GROUPED | {"is_causal": False})
    answered = generate(model, cache := Cache(model.config), PROMPT)
    generate(model, cache, torch.cat([answered, OTHER[:, :9]], 1))


def test_rows_that_swap_their_adapters():
    model = peft.get_peft_model(built("llama"), peft.LoraConfig(init_lora_weights=False)).eval()
    cache, rows = Cache(model.config), torch.cat([PROMPT, OTHER[:, :70]])
    for names in ["default", "__base__"], ["__base__", "default"]:
        generate(model, cache, rows, adapter_names=names)


def test_prefix_tuning_takes_its_own_cache_and_kvx_says_so():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(built("llama", GROUPED | {"head_dim": 16}), config).eval()
    with pytest.warns(RuntimeWarning, match="kvx is not used, as prefix tuning"):
        got = model.generate(PROMPT, cache=Cache(model.config), **NEW)
    assert got.tolist() == model.generate(PROMPT, **NEW).tolist()


def test_virtual_tokens_in_a_second_turn():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(built("llama"), config).eval()
    answered = generate(model, cache := Cache(model.config), PROMPT)
    generate(model, cache, torch.cat([answered, OTHER[:, :9]], 1))


def tiny_llava():
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        text_config=GROUPED | {"model_type": "llama"},
        vision_config=shape | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 16},
        image_token_id=1,
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


WITH_IMAGE = torch.cat([PROMPT[:, :34], torch.ones(1, 4, dtype=torch.long), PROMPT[:, 34:]], 1)


def test_another_image():
    model = tiny_llava()
    cache = Cache(model.config)
    for length in 40, 40, 74:
        generate(model, cache, WITH_IMAGE[:, :length], pixel_values=torch.randn(1, 3, 32, 32))


@pytest.mark.filterwarnings("ignore:kvx publishes only 34 of 74")
@pytest.mark.parametrize(("salt", "shared"), [(None, 32), ("the image", 64)])
def test_a_hit_in_a_prompt_with_an_image(salt, shared):
    model, image = tiny_llava(), torch.randn(1, 3, 32, 32)
    for held in 0, shared:
        cache = match(model, WITH_IMAGE, salt=salt)
        assert cache.get_seq_length() == held
        generate(model, cache, WITH_IMAGE, pixel_values=image)
        publish(cache, WITH_IMAGE)


def test_the_position_offset_that_another_requests_image_left():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=GROUPED | {"head_dim": 16, "rope_parameters": rope, "vocab_size": 132},
        vision_config=vision | {"temporal_patch_size": 1},
        image_token_id=128,
        video_token_id=129,
    )
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()
    reference = copy.deepcopy(model)
    tokens = torch.cat([PROMPT[:, :40], torch.full((1, 16), 128), OTHER[:, :9]], 1)
    image = {
        "pixel_values": torch.randn(64, 12),
        "image_grid_thw": torch.tensor([[1, 8, 8]]),
        "mm_token_type_ids": (tokens == 128).long(),
    }
    model(PROMPT[:, :40], cache=(cache := match(model, PROMPT[:, :40])))
    publish(cache, PROMPT[:, :40])
    for inputs in {"tokens": PROMPT}, {"tokens": tokens, **image}:
        model.generate(tokens, max_new_tokens=1, **image)
        generate(model, match(model, inputs["tokens"]), reference=reference, **inputs)
    model(PROMPT[:, 32:], cache=(cache := match(model, PROMPT)))
    with pytest.warns(RuntimeWarning, match="only 32 of 70 tokens"):
        publish(cache, PROMPT)


def tiny_t5():
    torch.manual_seed(0)
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=128, decoder_start_token_id=0, **shape)
    return transformers.T5ForConditionalGeneration(config).eval()


def test_an_encoders_next_input():
    model = tiny_t5()
    cache = Cache(model.config)
    for tokens in PROMPT, PROMPT, OTHER[:, :70], OTHER:
        generate(model, cache, tokens)


def test_an_encoders_next_input_is_refused_outside_generate():
    model, start = tiny_t5(), torch.tensor([[0, 5]])
    cache = Cache(model.config)
    for _ in range(2):
        model(PROMPT, decoder_input_ids=start, cache=cache)
    with pytest.raises(ValueError, match="4 tokens for another input of the encoder"):
        model(OTHER[:, :70], decoder_input_ids=start, cache=cache)
    cache.reset()
    model(OTHER[:, :70], decoder_input_ids=start, cache=cache)
    assert cache.get_seq_length() == 2


def test_whisper_on_several_windows_of_audio():
    torch.manual_seed(0)
    shape = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3}
    config = transformers.WhisperConfig(
        vocab_size=300,
        max_source_positions=50,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        pad_token_id=100,
        bos_token_id=100,
        eos_token_id=100,
        decoder_start_token_id=101,
        begin_suppress_tokens=None,
        **shape,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.no_timestamps_token_id = 240
    audio, options = torch.randn(1, 80, 450), {"max_new_tokens": 5, "return_timestamps": True}
    expected = model.generate(audio, return_segments=True, **options)
    assert len(expected["segments"][0]) > 2
    got = model.generate(audio, cache=Cache(config), **options)
    assert got.tolist() == expected["sequences"].tolist()


def test_a_matched_prompt_that_is_fed_from_its_start_is_refused():
    model = built("llama")
    publish(cache := match(model, PROMPT), generate(model, cache, PROMPT))
    cache = match(model, PROMPT)
    with pytest.raises(ValueError, match="holds its first 64 tokens already"):
        model(PROMPT, cache=cache)
    torch.testing.assert_close(
        model(PROMPT[:, 64:], cache=cache).logits,
        model(PROMPT).logits[:, 64:],
        rtol=1e-4,
        atol=5e-4,
    )


@pytest.mark.parametrize("tokens", [tiny_mlx.prompt(70), [5] * 70], ids=["random", "one id"])
def test_a_matched_prompt_that_is_fed_from_its_start_is_refused_in_mlx(tokens):
    model = copy.deepcopy(tiny_mlx.tiny("llama"))
    model(mx.array([tokens]), cache=(cache := kvx.mlx_lm.match(model, tokens)))
    kvx.mlx_lm.publish(cache, tokens)
    cache = kvx.mlx_lm.match(model, tokens)
    with pytest.raises(ValueError, match="Feed only the rest, from token 64"):
        tiny_mlx.generate(model, tokens, 2, prompt_cache=cache)
    tiny_mlx.assert_same_generation(model, cache, tokens, fed=64)
