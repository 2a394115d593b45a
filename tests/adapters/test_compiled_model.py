"""A model under torch.compile, which is slow to trace with kvx's cache."""

import kvx
import pytest
import torch
from support.tiny_models import built

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Dynamo")]


def test_a_compiled_model_matches_and_publishes():
    model, tokens = torch.compile(built("llama"), backend="eager"), torch.arange(2, 42)[None]
    model(tokens, cache=(cache := kvx.transformers.match(model, tokens)))
    kvx.transformers.publish(cache, tokens)
    assert kvx.transformers.match(model, tokens).get_seq_length() == 32
