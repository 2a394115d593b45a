"""A tiny model of each kind that a pool reuses, in float32."""

import functools

import torch
import transformers

from support import every_model, tiny_models

TEXT_KINDS = [
    "llama",
    "gemma3_text",
    "gpt_oss",
    "qwen3_5_text",
    "qwen3_next",
    "lfm2",
    "falcon_h1",
    "granitemoehybrid",
    "nemotron_h",
    "gemma3n_text",
    "gemma4_text",
    "deepseek_v3",
]
IMAGE, START, END = 127, 125, 124
_TEXT = tiny_models.GROUPED | {"head_dim": 16}
_CLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "patch_size": 4}
_CLIP |= {"num_attention_heads": 2, "image_size": 16}


def ids(length, seed=0):
    return torch.randint(3, 120, (1, length), generator=torch.Generator().manual_seed(seed))


@functools.cache
def build(kind):
    torch.manual_seed(0)
    if kind in MEDIA_KINDS:
        return MEDIA_KINDS[kind]().eval()
    if kind in tiny_models.CONFIGS:
        return tiny_models.built(kind)
    return every_model.build(kind)


def _qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config=_TEXT | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "hidden_size": 64,
            "num_heads": 2,
            "patch_size": 4,
        },
        image_token_id=IMAGE,
        video_token_id=126,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    return transformers.Qwen2VLForConditionalGeneration(config)


def _gemma3():
    config = transformers.Gemma3Config(
        text_config=tiny_models.SLIDING | {"sliding_window": 24},
        vision_config=_CLIP,
        mm_tokens_per_image=16,
        image_token_index=IMAGE,
        boi_token_index=START,
        eoi_token_index=END,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def _llava():
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_TEXT),
        vision_config=transformers.CLIPVisionConfig(**_CLIP),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def _qwen2_audio():
    audio = {"num_mel_bins": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "d_model": 16}
    config = transformers.Qwen2AudioConfig(
        audio_config=audio | {"encoder_ffn_dim": 16, "max_source_positions": 32},
        text_config=_TEXT | {"model_type": "qwen2"},
        audio_token_index=IMAGE,
    )
    return transformers.Qwen2AudioForConditionalGeneration(config)


MEDIA_KINDS = {
    "qwen2_vl": _qwen2_vl,
    "gemma3": _gemma3,
    "llava": _llava,
    "qwen2_audio": _qwen2_audio,
}


def picture():
    """The 18 tokens of one image or sound."""
    return torch.tensor([[START, *[IMAGE] * 16, END]])


def media_inputs(kind, tokens, seeds):
    """What a processor gives beside the ids, for one image or sound with each seed."""

    def random(*shape):
        parts = [torch.randn(shape, generator=torch.Generator().manual_seed(x)) for x in seeds]
        return torch.cat(parts)

    types = (tokens == IMAGE).int()
    if kind == "qwen2_vl":
        grid = torch.tensor([[1, 8, 8]] * len(seeds))
        return {"pixel_values": random(64, 96), "image_grid_thw": grid, "mm_token_type_ids": types}
    if kind == "qwen2_audio":
        mask = torch.ones(len(seeds), 64, dtype=torch.long)
        return {"input_features": random(1, 8, 64), "feature_attention_mask": mask}
    further = {"token_type_ids": types} if kind == "gemma3" else {}
    return {"pixel_values": random(1, 3, 16, 16), **further}


def encoder_of(model):
    names = "visual", "vision_tower", "audio_tower"
    return next(module for name, module in model.named_modules() if name.endswith(names))


def left_padded(rows):
    width = max(row.shape[1] for row in rows)
    pad = functools.partial(torch.nn.functional.pad, value=0)
    tokens = torch.cat([pad(row, (width - row.shape[1], 0)) for row in rows])
    mask = torch.cat([pad(torch.ones_like(row), (width - row.shape[1], 0)) for row in rows])
    return {"input_ids": tokens, "attention_mask": mask}


def check_generate(pool, model, tokens=None, *, salt=None, **options):
    """Holds a pool's tokens and logits to the stock ones. Returns the tokens, and those reused."""
    if tokens is not None:
        options = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **options}
    options = {
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    } | options
    torch.manual_seed(2)
    expected = model.generate(**options)
    before = pool.stats().prefix_hit_tokens
    torch.manual_seed(2)
    result = pool.generate(**options, salt=salt)
    assert result.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=5e-4)
    return result.sequences, pool.stats().prefix_hit_tokens - before
