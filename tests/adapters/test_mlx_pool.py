"""kvx.mlx_lm.Pool, and the server on it, against mlx-lm's own caches."""

import functools
import json
import random
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import kvx
import mlx.core as mx
import mlx_lm
import pytest
import tokenizers
import transformers
from kvx._cli import main
from kvx.mlx_lm import Pool
from mlx.utils import tree_flatten
from support import every_mlx_model, tiny_mlx
from support.every_mlx_model import uncompiled  # noqa: F401
from support.tiny_mlx import generate, prompt

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("uncompiled"),
]
KINDS = ["llama", "gemma3_text", "gpt_oss", "lfm2", "deepseek_v3"]
KINDS += ["qwen3_5", "qwen3_next", "falcon_h1", "granitemoehybrid", "nemotron_h"]
KINDS += ["gemma3n", "gemma4_text"]
FEW_KINDS = ["llama", "gemma3_text", "lfm2", "deepseek_v3"]


@functools.cache
def build(kind):
    return tiny_mlx.tiny(kind) if kind in tiny_mlx.CONFIGS else every_mlx_model.build(kind)


@functools.cache
def tokenizer():
    """Its words are the numbers of its ids, and it has no end of text among them."""
    words = {str(id): id for id in range(128)} | {"<end>": 128}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<end>")


def check(pool, model, tokens, count=6, salt=None, **settings):
    """Holds a pool's answer to the stock one. Returns all tokens, and those that were reused."""
    before = pool.stats().prefix_hit_tokens
    responses = pool.stream_generate(tokenizer(), tokens, max_tokens=count, salt=salt, **settings)
    answer = [response.token for response in responses]
    settings.pop("draft_model", None)
    assert answer == generate(model, tokens, count, **settings)[0]
    return tokens + answer, pool.stats().prefix_hit_tokens - before


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_with_a_regenerated_and_an_edited_turn(kind):
    model = build(kind)
    pool = Pool(model)
    first, reused = check(pool, model, prompt(70), 20)
    assert reused == 0 and check(pool, model, prompt(70))[1] >= 64
    assert check(pool, model, first + prompt(25, 2))[1] >= 80
    assert check(pool, model, first[:75] + prompt(9, 3) + first[80:])[1] >= 64
    assert check(pool, model, prompt(70), salt="another tenant")[1] == 0
    assert pool.stats().sequences == 0


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2", "gemma4_text", "deepseek_v3"])
def test_ten_questions_on_one_document(kind):
    model = build(kind)
    pool = Pool(model)
    for question in range(10):
        before = pool.stats().prefix_hit_tokens
        tokens = prompt(2000) + prompt(90, 10 + question)
        pool.generate(tokenizer(), tokens, max_tokens=200 if question == 1 else 1)
        assert question < 2 or pool.stats().prefix_hit_tokens - before >= 1800


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_each_prompt_of_a_batch_reuses_its_own(kind):
    model = build(kind)
    pool, wrapped = Pool(model), mlx_lm.tokenizer_utils.TokenizerWrapper(tokenizer())
    check(pool, model, prompt(65))
    prompts = [prompt(65) + prompt(20, 2), prompt(1, 3), prompt(40, 4)]
    response = pool.batch_generate(wrapped, prompts, max_tokens=20, return_token_ids=True)
    assert response.token_ids == [generate(model, tokens, 20)[0] for tokens in prompts]
    assert pool.stats().prefix_hit_tokens >= 64 and response.caches is None
    assert check(pool, model, prompts[2] + response.token_ids[2] + [5])[1] >= 48


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_drafts_go_on_from_a_hit(kind):
    model, draft = build(kind), tiny_mlx.tiny("llama", seed=0)
    pool = Pool(model)
    first, _ = check(pool, model, prompt(70), 20, draft_model=draft)
    assert check(pool, model, first + prompt(9, 2), 12, draft_model=draft)[1] >= 80


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_text_and_settings_are_mlx_lms(kind, capsys):
    model, text = build(kind), " ".join(map(str, prompt(65)))
    penalty = mlx_lm.sample_utils.make_logits_processors(repetition_penalty=9.0)
    pool, settings = Pool(model), {"max_tokens": 20, "logits_processors": penalty}
    expected = mlx_lm.generate(model, tokenizer(), text, **settings)
    for verbose in False, True:
        assert pool.generate(tokenizer(), text, verbose=verbose, **settings) == expected
    assert capsys.readouterr().out == expected + "\n"

    batch = mlx_lm.tokenizer_utils.TokenizerWrapper(tokenizer()), [prompt(65), prompt(9)]
    with pytest.warns(RuntimeWarning, match="logits processors"):
        texts = pool.batch_generate(*batch, **settings).texts
    assert texts == mlx_lm.batch_generate(model, *batch, **settings).texts
    with pytest.raises(ValueError, match="prompt is empty"):
        pool.generate(tokenizer(), [])
    with pytest.raises(ValueError, match="a pool has its own"):
        pool.generate(tokenizer(), text, prompt_cache=[])


def test_embeddings_are_a_part_of_the_key():
    model, tokens = build("llama"), prompt(60)
    pool, embeddings = Pool(model), model.model.embed_tokens(mx.array(tokens))
    other = mx.concatenate([embeddings[:40], -embeddings[40:]])
    reused = [check(pool, model, tokens, input_embeddings=x)[1] for x in (embeddings, other, other)]
    assert reused == [0, 32, 48] and check(pool, model, tokens)[1] == 0


def test_a_stream_that_is_closed_early_is_published():
    model = build("lfm2")
    pool = Pool(model)
    responses = pool.stream_generate(tokenizer(), prompt(30), max_tokens=50)
    answer = [next(responses).token for _ in range(9)]
    responses.close()
    assert check(pool, model, prompt(30) + answer + [3])[1] == 39


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_random_conversations_under_a_tight_limit(kind):
    model, chance, limit = build(kind), random.Random(kind), 250_000
    pool, texts, reused = Pool(model, memory_limit=limit), [prompt(60), prompt(60, 2)], 0
    for _ in range(30):
        text = chance.choice(texts[-6:])
        kept = min(chance.choice([len(text), chance.randint(1, len(text))]), 90)
        tokens = text[:kept] + prompt(chance.randint(1, 25), chance.randrange(99))
        salt = chance.choice([None, None, "a", "b"])
        text, hit = check(pool, model, tokens, chance.randint(1, 8), salt)
        texts.append(text)
        reused += hit
        assert pool.stats().used_bytes <= limit
    assert reused > 200 and pool.stats().used_bytes > limit / 2


def test_threads_share_a_pool():
    model = build("lfm2")
    mx.eval(model.parameters())
    pool = Pool(model)
    prompts = [prompt(60) + prompt(20, 2 + seed % 3) for seed in range(9)]
    with ThreadPoolExecutor(3) as threads:
        texts = list(threads.map(lambda x: pool.generate(tokenizer(), x, max_tokens=6), prompts))
    assert texts == [mlx_lm.generate(model, tokenizer(), x, max_tokens=6) for x in prompts]
    assert pool.stats().prefix_hit_tokens > 0


@pytest.mark.parametrize("kind", ["lfm2", "falcon_h1"])
def test_match_and_publish_carry_recurrent_states(kind):
    model = build(kind)
    pool = Pool(model)
    cache = pool.match(prompt(40))
    tokens = prompt(40) + generate(model, prompt(40), 5, prompt_cache=cache)[0]
    kvx.mlx_lm.publish(cache, tokens)
    cache = pool.match([*tokens, 7, 8])
    assert cache[0].offset == 45
    answer = generate(model, [7, 8], 6, prompt_cache=cache)[0]
    assert answer == generate(model, [*tokens, 7, 8], 6)[0] and cache[0].offset == 53


def post(port, request):
    url, body = f"http://127.0.0.1:{port}/v1/completions", json.dumps(request).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, body, timeout=60) as response:
        return json.load(response)


def test_the_server_answers_as_mlx_lm_does_and_reuses_prefixes(tmp_path):
    model = build("llama")
    mx.save_safetensors(str(tmp_path / "model.safetensors"), dict(tree_flatten(model.parameters())))
    config = {"model_type": "llama", **tiny_mlx.CONFIGS["llama"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer().save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "kvx", "serve", "--memory-limit", "300 kb", "--"]
    with subprocess.Popen([*command, "--model", tmp_path, "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            # A request with a seed takes the server's other path, without batches.
            for question, settings in enumerate([{}, {}, {"seed": 1}]):
                text = " ".join(map(str, prompt(70) + prompt(5, 2 + question)))
                answer = post(port, {"prompt": text, "max_tokens": 6, **settings})
                expected = mlx_lm.generate(model, tokenizer(), text, max_tokens=6)
                assert answer["choices"][0]["text"] == expected
                reused = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
                assert reused == (64 if question else 0)
            with pytest.raises(urllib.error.HTTPError) as refusal:
                post(port, {"prompt": "5 " * 900, "max_tokens": 6})
            assert refusal.value.code == 503 and b"memory_limit" in refusal.value.read()
            assert post(port, {"prompt": text, "max_tokens": 6})["choices"][0]["text"] == expected
        finally:
            server.kill()


def test_the_server_refuses_the_flags_that_a_pool_replaces(capsys):
    assert main(["serve", "--", "--model", "x", "--kv-bits=4"]) == 1
    assert "Give --format before --" in capsys.readouterr().err
