"""`shift=True` in whole models.

With one layer that looks back, a token's keys do not depend on other tokens. So each step must give
what the stock model gives for the sinks and the window alone, with no gap between them.
"""

import importlib
import warnings

import kvx
import mlx.core as mx
import numpy as np
import pytest
import torch
from kvx._adapter.shift import PROBED_POSITIONS
from mlx.utils import tree_map
from support import every_model, tiny_mlx, tiny_models
from support.hub import SMOLLM2, model_folder
from support.tiny_models import GROUPED, built, prompt

WINDOW, SINKS = 12, 3
SHIFT = {"window": WINDOW, "sink_tokens": SINKS, "shift": True}
TOKENS = prompt(length=60)["input_ids"]
STEPS = 20, 1, 1, 30, 1, 6, 1
ONE = GROUPED | {"num_hidden_layers": 1, "max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 16}
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": ("llama", ONE),
    "llama3": ("llama", ONE | {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}),
    "yarn": ("qwen2", ONE | {"rope_parameters": YARN | {"rope_theta": 1e6}}),
    "qwen3": ("qwen3", ONE),
    "gemma": ("gemma", ONE),
    "gemma3": ("gemma3_text", ONE | TWO_KINDS | {"sliding_window": 1}),
    "phi": ("phi", ONE | {"head_dim": 16, "partial_rotary_factor": 0.5}),
    "phi3": ("phi3", ONE | {"partial_rotary_factor": 0.75}),
    "interleaved": ("cohere", ONE),
    "interleaved and partial": ("glm", ONE),
}
GEMMA_4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def seen(tokens, end):
    return [*tokens[: min(SINKS, end)], *tokens[max(end - WINDOW, SINKS) : end]]


def expected_logits(model, tokens):
    runs = (torch.tensor([seen(tokens, end + 1)]) for end in range(len(tokens)))
    return torch.stack([model(ids, use_cache=False).logits[0, -1] for ids in runs])


def assert_same(logits, expected):
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=5e-4)


def run(model, cache, tokens=TOKENS, steps=STEPS):
    return torch.cat([model(ids, cache=cache).logits[0] for ids in tokens.split(steps, 1)])


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_rope(name):
    model = built(*MODELS[name])
    cache = kvx.transformers.Cache(model.config, max_rollback=0, block_size=4, **SHIFT)
    assert_same(run(model, cache), expected_logits(model, TOKENS[0].tolist()))
    assert cache.dense_fallbacks == 0 and cache.get_mask_sizes(1, -1)[0] == WINDOW


def test_a_layer_without_rope_is_not_turned():
    model = built("smollm3", GROUPED | {"no_rope_layers": [1, 0]})
    run(model, cache := kvx.transformers.Cache(model.config, **SHIFT))
    ropes = cache._batch.model_cache.options["shift"]
    assert [len(rope.frequencies) for rope in ropes] == [16, 0]


def test_frequencies_that_a_cast_has_rounded_are_found():
    model = built("llama", GROUPED).to(torch.bfloat16)
    run(model, cache := kvx.transformers.Cache(model.config, **SHIFT))
    first, second = cache._batch.model_cache.options["shift"]
    errors = first.frequencies - model.model.rotary_emb.inv_freq.double().numpy()
    assert first is second and np.abs(errors).max() * PROBED_POSITIONS[-1] < 0.02


def test_dropout_does_not_hide_the_rope():
    model = built("llama", ONE | {"attention_dropout": 0.3}).train()
    kvx.transformers.Pool(model, **SHIFT)
    assert all(module.training for module in model.modules())


def test_masks_of_a_callers_own():
    model = built("llama", ONE)
    run(model, cache := kvx.transformers.Cache(model.config, **SHIFT), TOKENS[:, :39], 39)
    shown = torch.arange(40) != 1
    with pytest.raises(ValueError, match="the attention mask hides tokens"):
        model(TOKENS[:, 39:40], attention_mask=shown[None].long(), cache=cache)
    logits = model(TOKENS[:, 39:40], attention_mask=shown[None, None, None], cache=cache).logits
    ids, mask = torch.tensor([seen(TOKENS[0].tolist(), 40)]), shown[None, : SINKS + WINDOW].long()
    assert_same(logits[0, -1], model(ids, attention_mask=mask, use_cache=False).logits[0, -1])


@pytest.mark.parametrize("kept", [1, 3])
def test_gemma_4_which_skips_queries(kept):
    model = every_model.build("gemma4_text", num_kv_shared_layers=2, **GEMMA_4)
    logits = [
        model(TOKENS, cache=kvx.transformers.Cache(model.config, **SHIFT), **options).logits
        for options in ({}, {"logits_to_keep": kept})
    ]
    assert_same(logits[1], logits[0][:, -kept:])


def test_a_jump_within_a_pass_with_exact_tokens():
    model, logits = tiny_models.tiny("gemma3_text"), []
    for jump in 0, 200:
        positions = torch.arange(60)[None] + jump
        positions[:, :SINKS] -= jump
        cache = kvx.transformers.Cache(model.config, format="int8", exact_tokens=(4, 64), **SHIFT)
        logits.append(model(TOKENS, position_ids=positions, cache=cache).logits[0, 30:])
    np.testing.assert_allclose(*logits, atol=0.01)  # The exact copies are float16.


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_position_ids_that_jump(name, tmp_path):
    model = built(*MODELS[name])
    cache = kvx.transformers.Cache(model.config, **SHIFT)
    positions = torch.arange(60)[None] + 200 * (torch.arange(60) >= SINKS)
    first = model(TOKENS[:, :50], position_ids=positions[:, :50], cache=cache).logits[0]
    kvx.transformers.save(model, cache, tmp_path / "snapshot")
    cache = kvx.transformers.load(model, tmp_path / "snapshot")
    with pytest.raises(ValueError, match="position 50 where at least 250 is due"):
        model(TOKENS[:, 50:], cache=cache)
    rest = model(TOKENS[:, 50:], position_ids=positions[:, 50:], cache=cache).logits[0]
    assert_same(torch.cat([first, rest]), expected_logits(model, TOKENS[0].tolist()))


def greedy(model, tokens, count):
    for _ in range(count):
        ids = torch.tensor([seen(tokens, len(tokens))])
        tokens = [*tokens, int(model(ids, use_cache=False).logits[0, -1].argmax())]
    return tokens[-count:]


def test_a_pool_shifts_by_default_in_padded_batches_and_after_hits():
    model = built(*MODELS["llama"])
    pool = kvx.transformers.Pool(model, window=WINDOW, sink_tokens=SINKS)
    inputs = prompt(padded=True, length=40)
    expected = [greedy(model, ids[ids > 0].tolist(), 25) for ids in inputs["input_ids"]]
    for _ in range(2):
        assert pool.generate(**inputs, max_new_tokens=25)[:, 40:].tolist() == expected
    assert pool.stats().prefix_hit_tokens >= 64


def test_drafts_and_beams():
    model = built(*MODELS["llama"])
    ids = TOKENS[:, :9].repeat(1, 4)

    def generate(**options):
        cache = kvx.transformers.Cache(model.config, **SHIFT)
        return model.generate(ids, cache=cache, max_new_tokens=20, **options)

    assert generate(prompt_lookup_num_tokens=4)[0, 36:].tolist() == greedy(
        model, ids[0].tolist(), 20
    )
    beams = generate(
        num_beams=3, length_penalty=0.0, return_dict_in_generate=True, output_scores=True
    )
    tokens = beams.sequences[0]
    scores = expected_logits(model, tokens.tolist()).log_softmax(-1)[range(35, 55), tokens[36:]]
    assert_same(beams.sequences_scores[0], scores.sum())


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("gpt2", None, "learned positions"),
        ("gptj", tiny_models.COMMON | {"rotary_dim": 8}, "learned positions"),
        ("falcon", tiny_models.COMMON | {"alibi": True}, "learned positions"),
        ("llama", ONE | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "its scale"),
        (
            "phi3",
            ONE
            | {"rope_parameters": LONGROPE, "head_dim": 16, "original_max_position_embeddings": 16},
            "its scale",
        ),
        ("ministral3", ONE, "scales its queries"),
        ("mistral", None, "windows of their own"),
    ],
)
def test_models_that_cannot_be_shifted(name, settings, reason):
    model = built(name, settings)
    with pytest.raises(ValueError, match=f"shift cannot work, because .*{reason}"):
        model(TOKENS, cache=kvx.transformers.Cache(model.config, **SHIFT))
    with pytest.raises(ValueError, match=reason):
        kvx.transformers.Pool(model, **SHIFT)


def test_a_pool_leaves_such_a_model_unshifted():
    model = built("gpt2")
    pool = kvx.transformers.Pool(model, window=WINDOW, sink_tokens=SINKS)
    cache = kvx.transformers.Cache(model.config, window=WINDOW, sink_tokens=SINKS)
    expected = model.generate(TOKENS, cache=cache, max_new_tokens=5)
    assert torch.equal(pool.generate(TOKENS, max_new_tokens=5), expected)


def test_bad_requests():
    model, k = built(*MODELS["llama"]), torch.ones(1, 2, 3, 32)

    def make(**options):
        return kvx.transformers.Cache(model.config, **options)

    for call, error, message in [
        (lambda: make(shift=True, window=8), ValueError, "shift is given alone"),
        (lambda: make(**SHIFT | {"shift": "yes"}), TypeError, "must be True, False or None"),
        (lambda: make(**SHIFT).update(k, k, 0), ValueError, "none is running"),
        (lambda: model.generate(**prompt(padded=True), cache=make(**SHIFT)), ValueError, "padding"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_unshifted_sinks_beyond_the_trained_length_warn_once():
    model, options = built(*MODELS["llama"]), {"window": WINDOW, "sink_tokens": SINKS}
    cache = kvx.transformers.Cache(model.config, **options)
    run(model, cache, TOKENS[:, :32], [31, 1])
    with pytest.warns(RuntimeWarning, match="further away than the 32 positions"):
        run(model, cache, TOKENS[:, :1], 1)
    run(model, cache)
    with pytest.warns(RuntimeWarning, match="sink tokens"):
        cache = kvx.transformers.Cache(model.config, **options)
        model(TOKENS[:, :8], position_ids=torch.arange(8)[None] * 9, cache=cache)
    model = mlx_model("llama", max_position_embeddings=32)
    with pytest.warns(RuntimeWarning, match="further away than the 32 positions"):
        model(mx.array(TOKENS.numpy()), cache=kvx.mlx_lm.make_prompt_cache(model, **options))


def test_a_real_model_reads_as_well_past_a_million_positions():
    from pydoc_data.topics import topics

    import transformers

    folder = model_folder(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = " ".join(topics["specialnames"].split())[:2000]
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    ids = ids[:, :200]

    def perplexity(jump, shift):
        positions = torch.arange(200)[None] + jump * (torch.arange(200) >= 4)
        cache = kvx.transformers.Cache(model.config, window=96, sink_tokens=4, shift=shift)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The sink tokens")
            logits = model(ids, position_ids=positions, cache=cache).logits
        return torch.nn.functional.cross_entropy(logits[0, 100:-1], ids[0, 101:]).exp().item()

    near = perplexity(0, True)
    assert perplexity(1_234_567, True) == pytest.approx(near, rel=0.02)
    assert perplexity(1_234_567, False) > 3 * near


def mlx_model(name, **changes):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    settings = tiny_mlx.COMMON | {"model_type": name, "num_hidden_layers": 1, **changes}
    model, random = module.Model(module.ModelArgs.from_dict(settings)), np.random.default_rng(0)

    def large(x):
        return x if x.ndim == 1 else mx.array(random.standard_normal(x.shape, np.float32) * 0.2)

    model.update(tree_map(large, model.parameters()))
    return model


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("llama", {"rope_traditional": True}),
        ("llama", {"rope_scaling": LLAMA3}),
        ("qwen3", {"rope_scaling": YARN}),
        ("phi", {"partial_rotary_factor": 0.5}),
        ("gemma3_text", {"num_hidden_layers": 2, "sliding_window": 1, "sliding_window_pattern": 2}),
    ],
)
def test_mlx_models_with_a_snapshot_between(name, changes, tmp_path):
    model, tokens = mlx_model(name, **changes), TOKENS[0].tolist()
    cache, logits = kvx.mlx_lm.make_prompt_cache(model, **SHIFT), []
    for ids in TOKENS.split(STEPS, 1):
        logits += model(mx.array(ids.numpy()), cache=cache)[0].tolist()
        if ids.shape[1] == 30:
            kvx.mlx_lm.save(model, cache, tmp_path / "snapshot", metadata={"turn": "1"})
            cache = kvx.mlx_lm.load(model, tmp_path / "snapshot")
    expected = [model(mx.array([seen(tokens, end + 1)]))[0, -1].tolist() for end in range(60)]
    assert_same(logits, expected)
    assert kvx.inspect(tmp_path / "snapshot").metadata["turn"] == "1"


def test_mlx_refuses_learned_positions():
    sizes = {"n_ctx": 64, "n_embd": 64, "n_head": 2, "n_layer": 1, "n_positions": 64}
    model = mlx_model("gpt2", layer_norm_epsilon=1e-5, **sizes)
    with pytest.raises(ValueError, match="learned positions"):
        kvx.mlx_lm.make_prompt_cache(model, **SHIFT)


def test_load_restores_an_unshifted_window_and_its_sinks(tmp_path):
    model, path = tiny_models.tiny("llama"), tmp_path / "snapshot"
    cache = kvx.transformers.Cache(model.config, window=WINDOW, sink_tokens=SINKS, format="int8")
    run(model, cache)
    kvx.transformers.save(model, cache, path, metadata={"turn": "1"})
    loaded = kvx.transformers.load(model, path)
    assert torch.equal(run(model, loaded), run(model, cache))
    assert kvx.inspect(path).metadata["turn"] == "1"
    for changed in {"window": 9}, {"shift": True}:
        with pytest.raises(kvx.SnapshotError, match=r"its window is|without shift"):
            kvx.transformers.load(model, path, **changed)
