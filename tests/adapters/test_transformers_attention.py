"""attn_implementation="kvx" on models that it does not fit, and the advice to use it."""

import warnings

import kvx.transformers  # noqa: F401
import pytest
import torch
import transformers
from support.every_model import build, tiny_config
from support.stock_comparison import assert_same_logits, empty_cache, generate, repeating_prompt
from support.tiny_models import prompt

pytestmark = pytest.mark.filterwarnings("ignore:kvx copies")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("bloom", "attention code of its own"),
        ("gpt_neo", "attention code of its own"),  # It looks the name up as it is built.
        ("inkling2_text", "only with its eager attention"),  # kvx would ignore its sinks.
        ("minimax_m3_vl_text", "only under the name 'sdpa'"),
    ],
)
def test_kvx_attention_steps_aside_and_says_why(name, reason):
    inputs = prompt(padded=True)
    expected = generate(build(name), inputs)
    model = build(name, "kvx")
    with pytest.warns(RuntimeWarning, match=reason):
        assert_same_logits(generate(model, inputs, cache=empty_cache(model)), expected)
    assert_same_logits(generate(model, inputs), expected)


@pytest.mark.parametrize("way", ["from_pretrained", "set_attn_implementation", "config"])
def test_it_steps_aside_however_it_was_chosen_and_without_a_cache(way, tmp_path):
    model, tokens = build("bigbird_pegasus"), prompt()["input_ids"]
    expected = model(tokens, use_cache=False).logits
    if way == "from_pretrained":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path, attn_implementation="kvx")
    elif way == "set_attn_implementation":
        model.set_attn_implementation("kvx")
    else:
        model.config._attn_implementation = "kvx"
    with pytest.warns(RuntimeWarning, match="'eager' attention instead"):
        assert_same_logits(model(tokens, use_cache=False).logits, expected)


def test_each_part_of_a_model_is_judged_by_itself():
    def make(implementation):
        torch.manual_seed(0)
        config = transformers.EncoderDecoderConfig(
            encoder=tiny_config("bert", is_decoder=False).to_dict(),
            decoder=tiny_config("rembert", add_cross_attention=True).to_dict(),
        )
        auto_class = transformers.AutoModelForSeq2SeqLM
        return auto_class.from_config(config, attn_implementation=implementation).eval()

    inputs = prompt(padded=True) | {"decoder_input_ids": prompt(padded=True)["input_ids"]}
    model = make("kvx")
    with pytest.warns(RuntimeWarning, match="kvx gives rembert 'eager'"):
        assert_same_logits(model(**inputs).logits, make("eager")(**inputs).logits)
    assert model.encoder.config._attn_implementation == "kvx"


def test_an_encoder_that_makes_no_mask_steps_aside_too():
    def make(implementation):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.MarkupLMConfig(vocab_size=128, num_hidden_layers=1, **sizes)
        return transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()

    hidden = torch.randn(1, 5, 32)
    with pytest.warns(RuntimeWarning, match="'eager' attention instead"):
        assert_same_logits(make("kvx").encoder(hidden)[0], make("eager").encoder(hidden)[0])


def test_gemma_4_stays_causal_when_it_checks_drafts():
    options = {"prompt_lookup_num_tokens": 3}
    expected = generate(build("gemma4_text"), repeating_prompt(), **options)
    model = build("gemma4_text", "kvx")
    cache = empty_cache(model)
    with pytest.warns(RuntimeWarning, match="'sdpa' attention instead"):
        assert_same_logits(generate(model, repeating_prompt(), cache=cache, **options), expected)
    assert cache.dense_fallbacks == 0


def test_a_subclass_without_source_keeps_kvx_attention():
    subclass = type("Mine", (transformers.Gemma2ForCausalLM,), {"__module__": "notebook"})
    model = subclass._from_config(tiny_config("gemma2"), attn_implementation="kvx").eval()
    cache = empty_cache(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "kvx")
        generate(model, prompt(), cache=cache)
    assert model.config._attn_implementation == "kvx"


@pytest.mark.parametrize(
    ("name", "advice"),
    [("gemma2", "kvx"), ("gemma4_text", "sdpa"), ("bloom", None)],
)
def test_the_warning_recommends_only_what_would_fuse(name, advice):
    model = build(name, "eager")
    with pytest.warns(RuntimeWarning, match="kvx copies") as caught:
        model(**prompt(), cache=empty_cache(model))
    (message,) = (str(x.message) for x in caught if "kvx copies" in str(x.message))
    if advice is None:
        assert "attn_implementation" not in message
    else:
        assert f"attn_implementation={advice!r}" in message
