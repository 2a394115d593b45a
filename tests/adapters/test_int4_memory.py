"""After a forward pass, int4 holds less than float16, whether attention is fused or not."""

import kvx
import mlx.core as mx
import pytest
import torch
from support import tiny_mlx
from support.tiny_models import tiny

pytestmark = pytest.mark.filterwarnings("ignore:kvx copies")


def held_in_transformers(name, tokens, format):
    model = tiny(name)
    cache = kvx.transformers.Cache(model.config, format=format)
    with torch.no_grad():
        model(tokens, cache=cache)
    return cache.stats()


def held_in_mlx(name, tokens, format):
    model = tiny_mlx.tiny.__wrapped__(name)  # A model's caches share their figures.
    cache = kvx.mlx_lm.make_prompt_cache(model, format=format)
    mx.eval(model(mx.array(tokens.tolist()), cache=cache))
    return cache[0].stats()


@pytest.mark.parametrize("shape", [(1, 128), (3, 200), (1, 400)], ids=str)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("held", [held_in_transformers, held_in_mlx])
def test_int4_is_below_float16_after_a_prompt(held, name, shape):
    tokens = torch.randint(3, 100, shape, generator=torch.Generator().manual_seed(0))
    int4, float16 = (held(name, tokens, format) for format in ("int4", "float16"))
    assert int4.used_bytes + int4.exact_bytes < float16.used_bytes
