"""Compares each way of using kvx with transformers' own cache, on one model."""

import tempfile
import traceback
import warnings
from pathlib import Path

import kvx
import torch

from support.tiny_models import prompt

NEW_TOKENS = 4
SHARED_TOKENS = 16  # one block


def generate(model, inputs, **options):
    """The logits of each step of greedy decoding, [steps, rows, vocabulary]."""
    result = model.generate(
        **inputs,
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(result.logits)


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=5e-4)


def is_refusal(error):
    """Whether the adapter raised the error on purpose. The core's own checks do not count."""
    last_frame = traceback.extract_tb(error.__traceback__)[-1]
    folder = Path(last_frame.filename).parent
    is_adapter = folder.parent.name == "kvx" and folder.name in ("transformers", "_adapter")
    return isinstance(error, ValueError) and is_adapter and last_frame.line.startswith("raise ")


def empty_cache(model):
    return kvx.transformers.Cache(model.config)


def matched_cache(model, hit=SHARED_TOKENS):
    """A cache that holds the prompt's first block, which another request has published."""
    tokens = prompt()["input_ids"]
    first = kvx.transformers.match(model, tokens)
    # A recurrent state serves only the length at which it is published.
    has_states = first._batch.model_cache.layout.other_states
    shared = tokens[:, :SHARED_TOKENS] if has_states else tokens
    new_tokens = 1 if has_states else NEW_TOKENS
    model.generate(
        shared, attention_mask=torch.ones_like(shared), cache=first, max_new_tokens=new_tokens
    )
    kvx.transformers.publish(first, shared)
    cache = kvx.transformers.match(model, tokens)
    assert cache.get_seq_length() == hit
    return cache


def loaded_cache(model):
    """A cache that holds the prompt's first block, from a snapshot."""
    first = empty_cache(model)
    model.generate(prompt()["input_ids"][:, :SHARED_TOKENS], cache=first, max_new_tokens=1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "prompt.kvx"
        kvx.transformers.save(model, first, path)
        cache = kvx.transformers.load(model, path)
    assert cache.get_seq_length() >= SHARED_TOKENS
    return cache


def outcome(model, make_cache, inputs, expected, is_used=True, **options):
    """Returns "equal" or "refused". Any other result raises.

    Without `is_used`, the model must ignore the cache, or refuse it itself.
    """
    try:
        cache = make_cache(model)
        logits = generate(model, inputs, cache=cache, **options)
    except ValueError as error:
        if is_refusal(error) or (not is_used and "cache" in str(error)):
            return "refused"
        raise
    assert_same_logits(logits, expected)
    assert (cache.stats().used_bytes > 0) == is_used, "The model went round the cache."
    return "equal"


def pool_outcome(model, *cases):
    """Returns "equal", "unshared" or "refused". Each case is inputs and their stock logits."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            pool = kvx.transformers.Pool(model)
            for inputs, expected in cases[0], *cases:
                assert_same_logits(generate(pool, inputs), expected)
        except ValueError as error:
            if is_refusal(error):
                return "refused"
            raise
    if pool.stats().prefix_hit_tokens >= SHARED_TOKENS:
        return "equal"
    assert any("reuses nothing" in str(warning.message) for warning in caught)
    return "unshared"


def repeating_prompt():
    """A prompt in which prompt lookup finds drafts."""
    return {"input_ids": prompt(length=7)["input_ids"].repeat(1, 3)}
