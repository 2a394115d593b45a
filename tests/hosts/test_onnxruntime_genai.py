"""Whole models from onnxruntime-genai's builder, with the library and without it."""

import json
import os
import sys

import kvx
import numpy as np
import onnx
import onnxruntime_genai as genai
import pytest
import torch
import transformers
from support.hub import model_folder
from support.programs import run
from support.tiny_models import CONFIGS

pytestmark = pytest.mark.slow
genai.disable_telemetry_events()

SMOLLM2_BASE = "HuggingFaceTB/SmolLM2-135M"
# For each family, an attribute that its attention must have for the test to cover it.
TINY = {
    "llama": "do_rotary",
    "qwen3": "do_rotary",
    "gemma2": "softcap",
    "gpt_oss": "sliding_window_cache",
}


def build(source, folder):
    arguments = "-i", source, "-o", folder, "-c", folder / "cache", "-p", "fp32", "-e", "cpu"
    command = sys.executable, "-m", "onnxruntime_genai.models.builder", *arguments
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    run(*command, "--extra_options", "hf_token=false", env=quiet)
    return folder


def load(folder, with_kvx, **options):
    options["intra_op_num_threads"] = 2
    if with_kvx:
        options["custom_ops_library"] = kvx.get_plugin("onnxruntime")
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return genai.Model(config)


def start(model, prompts, **search):
    params = genai.GeneratorParams(model)
    params.set_search_options(max_length=400, batch_size=len(prompts), do_sample=False, **search)
    generator = genai.Generator(model, params)
    generator.append_tokens(np.array(prompts, np.int32))
    return generator


def generate(generator, steps):
    """Returns each step's logits."""
    logits = []
    for _ in range(steps):
        logits.append(generator.get_logits().copy())
        generator.generate_next_token()
    return np.array(logits)


def assert_same_logits(ours, stock):
    # The bound is relative to the largest logit, as each logit sums errors from all channels.
    np.testing.assert_allclose(ours, stock, 0, 1e-4 * np.abs(stock).max(), equal_nan=False)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    return build(model_folder(SMOLLM2_BASE), tmp_path_factory.mktemp("smollm2"))


def test_kvx_runs_every_layer(smollm2, capfd):
    generate(start(load(smollm2, True, log_severity_level=0), [[5, 6, 7]]), 1)
    assert capfd.readouterr().err.count("kvx ran GroupQueryAttention") == 30


@pytest.mark.parametrize("shares_buffers", [True, False])
def test_smollm2_gives_stocks_text_also_after_a_rewind(smollm2, shares_buffers):
    runs = []
    for with_kvx in True, False:
        model = load(smollm2, with_kvx)
        tokenizer = genai.Tokenizer(model)
        prompt = tokenizer.encode("The lighthouse keeper climbed the stairs, and")
        generator = start(model, [prompt], past_present_share_buffer=shares_buffers)
        logits = [generate(generator, 40)]
        texts = [tokenizer.decode(generator.get_sequence(0))]
        generator.rewind_to(len(prompt) + 10)
        generator.append_tokens(tokenizer.encode(" Meanwhile, in the harbor,"))
        logits.append(generate(generator, 30))
        texts.append(tokenizer.decode(generator.get_sequence(0)))
        runs.append((texts, np.concatenate(logits)))
    (texts, logits), (stock_texts, stock_logits) = runs
    assert texts == stock_texts and "Meanwhile" in texts[1] and len(set(texts[0].split())) > 15
    assert_same_logits(logits, stock_logits)


def test_smollm2_gives_stocks_logits_for_a_padded_batch(smollm2):
    logits = []
    for with_kvx in True, False:
        model = load(smollm2, with_kvx)
        texts = ["One", "A much longer prompt, about the history of ships and", "Water boils at"]
        prompts = genai.Tokenizer(model).encode_batch(texts).as_numpy()
        logits.append(generate(start(model, prompts), 12))
    assert_same_logits(*logits)


@pytest.mark.parametrize("family", TINY)
def test_tiny_models_of_other_families_give_stocks_logits(family, tmp_path):
    settings = CONFIGS[family] | {"eos_token_id": 0, "max_position_embeddings": 512}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(SMOLLM2_BASE))
    tokenizer.save_pretrained(tmp_path / "source")
    folder = build(tmp_path / "source", tmp_path / "onnx")

    nodes = onnx.load(folder / "model.onnx", load_external_data=False).graph.node
    attributes = [x for n in nodes if n.op_type == "GroupQueryAttention" for x in n.attribute]
    assert any(x.name == TINY[family] and (x.i > 0 or x.f > 0) for x in attributes)
    logits = []
    for with_kvx in True, False:
        generator = start(load(folder, with_kvx), [range(2, 72)], min_length=400)
        first = generate(generator, 60)
        generator.append_tokens(np.arange(30, 75, dtype=np.int32))
        logits.append(np.concatenate([first, generate(generator, 10)]))
    assert_same_logits(*logits)
