"""Rules that kvx._adapter holds for both adapters."""

import copy
import gc
import subprocess
import sys
import weakref

import kvx
import mlx.core as mx
import pytest
import torch
from support import tiny_mlx, tiny_models

TOKENS = list(range(2, 42))


class Transformers:
    adapter = kvx.transformers
    array = staticmethod(torch.tensor)
    tiny = staticmethod(tiny_models.tiny)

    @staticmethod
    def new_cache(model, **options):
        return kvx.transformers.Cache(model.config, **options)

    @staticmethod
    def batch(cache):
        return cache._batch


class MlxLm:
    adapter = kvx.mlx_lm
    array = staticmethod(mx.array)
    tiny = staticmethod(tiny_mlx.tiny)
    new_cache = staticmethod(kvx.mlx_lm.make_prompt_cache)

    @staticmethod
    def batch(cache):
        return cache[0]._batch


both_hosts = pytest.mark.parametrize("host", [Transformers, MlxLm])


def test_the_shared_code_imports_no_framework():
    program = """
import sys
import kvx._adapter.adapter, kvx._adapter.view
print(sorted({"torch", "transformers", "mlx", "mlx_lm"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@both_hosts
@pytest.mark.filterwarnings("ignore:kvx copies")
def test_an_option_that_is_none_follows_the_model(host):
    model = host.tiny("deepseek_v3")  # Its values are narrower than its keys.
    used_bytes = []
    for options in {}, dict.fromkeys(["format", "device", "value_dim", "window"]):
        cache = host.new_cache(model, **options)
        before = host.batch(cache).model_cache.cache.stats().used_bytes
        model(host.array([TOKENS]), cache=cache)
        used_bytes.append(host.batch(cache).model_cache.cache.stats().used_bytes - before)
    assert used_bytes[0] == used_bytes[1] > 0


@both_hosts
def test_a_filled_cache_refuses_another_number_of_rows_and_keeps_its_tokens(host):
    model = host.tiny("llama")
    cache = host.new_cache(model)
    model(host.array([TOKENS]), cache=cache)
    with pytest.raises(ValueError, match="holds 1 sequences but the model passed 2"):
        model(host.array([[5], [6]]), cache=cache)
    assert [host.batch(cache).lengths(layer) for layer in (0, 1)] == [[40], [40]]


@both_hosts
def test_prefixes_outlive_their_request_but_not_their_model(host):
    model = copy.deepcopy(host.tiny("llama"))
    cache = host.adapter.match(model, TOKENS)
    model(host.array([TOKENS]), cache=cache)
    host.adapter.publish(cache, TOKENS)
    memory = weakref.ref(host.batch(cache).model_cache.cache)
    del cache
    gc.collect()
    assert host.batch(host.adapter.match(model, TOKENS)).lengths(0) == [32]
    del model
    gc.collect()
    assert memory() is None
