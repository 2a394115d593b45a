"""Every causal model of transformers, tiny and in float32, against its stock cache."""

import contextlib
import functools
import re
import warnings

import pytest
import torch
from kvx.transformers._batch import TorchBatch
from support.every_model import MODEL_TYPES, build
from support.paths import ROOT
from support.stock_comparison import (
    assert_same_logits,
    empty_cache,
    generate,
    loaded_cache,
    matched_cache,
    outcome,
    pool_outcome,
    repeating_prompt,
)
from support.tiny_models import prompt

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:kvx (copies|gives|publishes|will not)"),
]

CANNOT_RUN = {
    "blt": "transformers cannot make its own cache from this config",
    "gemma3n": "its vision tower needs timm, and gemma3n_text is its decoder",
    "gemma4_assistant": "it runs only as another model's assistant",
    "gemma4_unified_assistant": "it runs only as another model's assistant",
    "musicgen": "with any cache, its generate feeds only the last token of a prompt",
}
# They have no cache, or one of their own kind, and `Cache` warns. These ignore it,
IGNORE_THE_CACHE = {"reformer", "xlnet"}
# and these refuse it themselves.
REFUSE_THE_CACHE = {"minimax", "openai-gpt"}
# kvx can hold no layer of these.
NO_LAYERS = {
    # They have no attention.
    *("falcon_mamba", "mamba", "mamba2", "rwkv", "xlstm"),
    *REFUSE_THE_CACHE,
    # All their attention layers keep an index or compressed keys.
    *("axk2", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "hy_v4", "qwen4", "qwen4_exp"),
    *("qwen4_exp_text", "qwen4_moe", "qwen4_moe_text", "qwen4_text"),
}
# A prefix or a snapshot would miss a part of these models' state, or they cannot go on from it.
OTHER_STATES = {
    *("dots3_note", "dots3_note_text", "jamba", "kolibri1_1", "mllama", "recurrent_gemma"),
    "zamba",
}
# These feed themselves other tokens than the prompt's, so `publish` warns and shares nothing.
NEVER_HIT = {"cpmant", "xlm"}
# Its generate replaces the prompt's first id, so `publish` refuses the prompt.
FEEDS_OTHER_IDS = {"musicgen_melody"}
# A pool runs these, but warns that it reuses nothing.
UNSHARED = OTHER_STATES | NEVER_HIT | FEEDS_OTHER_IDS | {"moshi", "prophetnet"}
# The keys are the rows of the table in docs/transformers.md.
REFUSED = {
    "One prompt": NO_LAYERS,
    "A left-padded batch": NO_LAYERS,
    "After `publish` and `match`": NO_LAYERS | IGNORE_THE_CACHE | OTHER_STATES | FEEDS_OTHER_IDS,
    "After `load`": NO_LAYERS | IGNORE_THE_CACHE | OTHER_STATES,
    '`attn_implementation="kvx"`': NO_LAYERS,
    "In a `Pool`, alone and padded": NO_LAYERS | IGNORE_THE_CACHE,
}
PLAIN, PADDED, MATCHED, LOADED, KVX_ATTENTION, POOLED = REFUSED


@contextlib.contextmanager
def values_out_of_place():
    """Makes kvx store each value of a prompt with its neighbour's key."""
    append = TorchBatch.append
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            TorchBatch,
            "append",
            lambda batch, layer, k, v, count: append(batch, layer, k, v.roll(1, 2), count),
        )
        yield


def recommended_implementation(model):
    """The `attn_implementation` that kvx's warning of dense copies names, if any."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.generate(**prompt(), cache=empty_cache(model), max_new_tokens=1)
    text = " ".join(str(warning.message) for warning in caught)
    found = re.search(r"kvx copies.*attn_implementation='(\w+)'", text)
    return found and found[1]


@pytest.mark.parametrize("name", [name for name in MODEL_TYPES if name not in CANNOT_RUN])
@torch.no_grad()
def test_a_model_gives_the_stock_logits_or_is_refused(name):
    model = build(name)
    with_kvx_attention = build(name, "kvx")
    plain = prompt(), generate(model, prompt())
    padded = prompt(padded=True), generate(model, prompt(padded=True))
    matched = functools.partial(matched_cache, hit=0) if name in NEVER_HIT else matched_cache

    is_used = name not in IGNORE_THE_CACHE | REFUSE_THE_CACHE
    outcomes = {
        PLAIN: outcome(model, empty_cache, *plain, is_used),
        PADDED: outcome(model, empty_cache, *padded, is_used),
        MATCHED: outcome(model, matched, *plain, is_used),
        LOADED: outcome(model, loaded_cache, *plain, is_used),
        KVX_ATTENTION: outcome(with_kvx_attention, empty_cache, *plain, is_used),
        POOLED: pool_outcome(build(name), plain, padded),
    }
    expected = {way: "refused" if name in REFUSED[way] else "equal" for way in REFUSED}
    assert outcomes == expected | ({POOLED: "unshared"} if name in UNSHARED else {})
    assert outcome(with_kvx_attention, empty_cache, *padded, is_used) == outcomes[KVX_ATTENTION]
    for inputs, expected in plain, padded:
        assert_same_logits(generate(with_kvx_attention, inputs), expected)
    if name in NO_LAYERS or not is_used:
        return

    if advice := recommended_implementation(model):
        advised = build(name, advice)
        cache = empty_cache(advised)
        assert_same_logits(generate(advised, prompt(), cache=cache), plain[1])
        assert cache.dense_fallbacks == 0

    # The comparison must be able to fail for this model.
    with values_out_of_place(), pytest.raises(AssertionError, match="not close"):
        outcome(model, empty_cache, *plain)

    # Beams reorder the cache and drafts crop it. transformers lacks one or both for some models.
    for inputs, options in (
        (prompt(), {"num_beams": 2}),
        (repeating_prompt(), {"prompt_lookup_num_tokens": 3}),
    ):
        try:
            expected = generate(model, inputs, **options)
        except Exception:
            continue
        assert outcome(with_kvx_attention, empty_cache, inputs, expected, **options) == "equal"


@pytest.mark.parametrize("name", CANNOT_RUN)
def test_a_model_that_is_left_out_fails_without_kvx(name):
    with pytest.raises(Exception):  # noqa: B017
        model = build(name)
        first_step = generate(model, prompt())[0]
        assert_same_logits(first_step, model(**prompt(), use_cache=False).logits[:, -1])


def test_the_docs_give_the_counts():
    page = " ".join((ROOT / "docs/transformers.md").read_text().split())
    runnable = len(MODEL_TYPES) - len(CANNOT_RUN)
    assert f"{runnable} of the {len(MODEL_TYPES)} causal" in page
    for way, refused in REFUSED.items():
        assert refused <= set(MODEL_TYPES)
        assert f"| {way} | {runnable - len(refused)} | {len(refused)} |" in page
