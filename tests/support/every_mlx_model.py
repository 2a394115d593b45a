"""Builds any of mlx-lm's models tiny, and runs it in each way that kvx is compared in."""

import copy
import importlib
import pkgutil
import sys
import types

import kvx.mlx_lm
import mlx.core as mx
import mlx_lm.models
import numpy as np
import pytest
from mlx.utils import tree_map
from mlx_lm.generate import BatchGenerator, speculative_generate_step
from mlx_lm.models import cache as stock

from support.mlx_settings import settings_for
from support.tiny_mlx import prompt

PROMPT = prompt(30)
PREFIX = 16  # one block, and twice the models' windows
MAX_KV_SIZE = 10
TOLERANCE = 1e-4  # for `distance`: float32 sums that are taken in another order


@pytest.fixture
def uncompiled():
    """On a CPU, MLX would run a C++ compiler for each fused function of each model."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def _import(name):
    # OLMo's module ends the process unless a package that it never uses is installed.
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "hf_olmo", types.ModuleType("hf_olmo"))
        return importlib.import_module(f"mlx_lm.models.{name}")


def model_names():
    names = [module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)]
    return [name for name in names if hasattr(_import(name), "Model")]


def build(name, seed=0):
    """A model whose weights are so large that every layer's attention shows in the logits."""
    module = _import(name)
    model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(settings_for(name))))
    if name == "phi3small":
        # It writes to the logits of these ids, which lie beyond a tiny vocabulary.
        model._dummy_tokenizer_ids = mx.array([], mx.int32)
    random = np.random.default_rng(seed)

    def randomize(weight):
        if weight.ndim < 2 or not mx.issubdtype(weight.dtype, mx.floating):
            return weight
        values = random.standard_normal(weight.shape, np.float32)
        return mx.array(values / np.sqrt(max(weight.shape[-1], 16), dtype=np.float32))

    model.update(tree_map(randomize, model.parameters()))
    model.eval()
    return model


def feed(model, cache, *steps):
    """The logits of all tokens in the steps, [tokens, vocabulary]."""
    return np.concatenate([np.array(model(mx.array([step]), cache=cache)[0]) for step in steps])


def start(model, cache):
    return feed(model, cache, PROMPT[:PREFIX])


def go_on(model, cache):
    """Feeds the rest of the prompt: a step longer than the windows, single tokens, and a pair."""
    rest = PROMPT[PREFIX:]
    return feed(model, cache, rest[:10], rest[10:11], rest[11:12], rest[12:])


def run_plain(model, cache):
    return np.concatenate([start(model, cache), go_on(model, cache)])


def run_padded(model, make_cache, **options):
    """The log-probabilities in a batch of unequal prompts, which come and go at other steps."""
    prompts = [prompt(length, length) for length in (21, 4, 13)]
    # The sampler's choice is fixed, so that a near tie cannot part two runs.
    batch = BatchGenerator(
        model, prefill_step_size=12, sampler=lambda scores: mx.full(len(scores), 7), **options
    )
    uids = batch.insert(prompts, [2, 5, 3], caches=[make_cache(model) for _ in prompts])
    scores = {uid: [] for uid in uids}
    while responses := batch.next_generated():
        for response in responses:
            scores[response.uid].append(np.array(response.logprobs))
    batch.close()
    return np.concatenate([scores[uid] for uid in uids])


def matched_cache(model):
    first = kvx.mlx_lm.match(model, PROMPT[:PREFIX])
    start(model, first)
    kvx.mlx_lm.publish(first, PROMPT[:PREFIX])
    return kvx.mlx_lm.match(model, PROMPT)


def loaded_cache(model, path):
    first = kvx.mlx_lm.make_prompt_cache(model)
    start(model, first)
    kvx.mlx_lm.save(model, first, path, PROMPT[:PREFIX])
    return kvx.mlx_lm.load(model, path)


def run_with_drafts(model, draft, cache):
    """The log-probabilities of speculative decoding, and those of plain steps to its tokens."""
    options = {"prompt_cache": cache, "max_tokens": 4, "num_draft_tokens": 2}
    steps = list(speculative_generate_step(mx.array(PROMPT[:PREFIX]), model, draft, **options))
    tokens = PROMPT[:PREFIX] + [token for token, *_ in steps[:-1]]
    logits = mx.array(feed(model, stock.make_prompt_cache(model), tokens)[PREFIX - 1 :])
    expected = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return np.array(mx.stack([scores for _, scores, _ in steps])), np.array(expected)


def distance(result, expected):
    """The largest difference, as a part of the spread of the expected scores."""
    assert result.shape == expected.shape
    return np.abs(result - expected).max() / expected.std()


def assert_same(result, expected):
    assert distance(result, expected) < TOLERANCE


def parts(cache):
    """A prompt cache's entries, with those that a CacheList holds in its place."""
    groups = (x.caches if isinstance(x, stock.CacheList) else [x] for x in cache)
    return [part for group in groups for part in group]
