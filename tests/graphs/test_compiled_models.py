"""transformers' models with kvx's cache, under torch.compile and torch.export."""

import copy
import io

import kvx
import pytest
import torch
import transformers
from support.graphs import Function, compiled, count_graphs, fresh_compiler  # noqa: F401
from support.tiny_models import assert_same_generation, built, prompt, tiny

pytestmark = pytest.mark.usefixtures("fresh_compiler")
TOKENS = torch.randint(2, 128, (1, 260), generator=torch.manual_seed(3))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def filled(model, length=5, **options):
    cache = kvx.transformers.Cache(model.config, **options)
    model(TOKENS[:, :length], cache=cache)
    return cache


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=5e-4)


def test_200_steps_and_a_rollback_take_one_graph():
    model = tiny("llama")
    step = compiled(lambda ids, cache: model(ids, cache=cache).logits, backend="inductor")
    expected = model(TOKENS, use_cache=False).logits
    cache = filled(model)
    for position in [*range(5, 125), *range(100, 180)]:
        cache.crop(position - cache.get_seq_length())
        assert_close(step(TOKENS[:, position, None].clone(), cache), expected[:, position, None])
    assert_close(step(TOKENS[:, 9, None].clone(), filled(model, 9)), expected[:, 9, None])
    assert (count_graphs(), cache.dense_fallbacks, cache.get_seq_length()) == (1, 0, 180)


CACHE = None


def test_a_global_cache_and_two_steps_in_one_graph(monkeypatch):
    model = tiny("llama")
    monkeypatch.setitem(globals(), "CACHE", filled(model))

    def two_steps(ids):
        return torch.cat([model(ids[:, i, None], cache=CACHE).logits for i in range(2)], 1)

    steps = compiled(two_steps)
    logits = [steps(TOKENS[:, start : start + 2].clone()) for start in range(5, 29, 2)]
    assert_close(torch.cat(logits, 1), model(TOKENS[:, :29], use_cache=False).logits[:, 5:])
    assert count_graphs() == 1


@pytest.mark.parametrize(
    ("name", "implementation", "padded"),
    [
        ("llama", "sdpa", True),
        ("gpt2", "sdpa", False),
        ("mistral", "sdpa", False),
        ("gemma2", "kvx", True),
        ("lfm2", "sdpa", False),
    ],
)
def test_generate_with_a_compiled_forward(name, implementation, padded):
    model = copy.deepcopy(tiny(name, attn_implementation=implementation))
    model.forward = compiled(model.forward)
    reference = tiny(name, attn_implementation="eager")
    assert_same_generation(model, reference=reference, **prompt(padded, length=5))
    assert count_graphs() <= 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_decoding_layer_is_one_operator(mode):
    model, calls = tiny("llama"), []

    def backend(graph, _):
        calls.extend(str(x.target) for x in graph.graph.nodes if "kvx." in str(x.target))
        return graph

    with mode():
        compiled(lambda ids, cache: model(ids, cache=cache), backend)(TOKENS[:, :1], filled(model))
    assert calls == ["kvx.model_step.default"] * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("between", [lambda k: k.add_(1), lambda _: torch._dynamo.graph_break()])
def test_an_update_stores_its_own_tokens_whatever_comes_before_the_attention(between, mode):
    def step(cache, x):
        outs = []
        for layer in range(2):
            k = x * 2
            keys, values = cache.update(k, k, layer)
            between(k)
            outs.append(torch.nn.functional.scaled_dot_product_attention(x, keys, values))
        return outs

    with mode():
        eager, traced = (filled(tiny("llama")) for _ in range(2))
        x = torch.ones(1, 2, 1, 32) / 4
        assert_close(torch.compile(step, backend="aot_eager")(traced, x), step(eager, x))
    assert (traced.get_seq_length(1), traced.dense_fallbacks) == (6, 0)


def test_autograd_may_be_on_until_a_backward_pass():
    model = built("llama")
    step = compiled(lambda ids, cache: model(ids, cache=cache).logits)
    with torch.enable_grad():
        logits = step(TOKENS[:, 5:6], filled(model))
        assert_close(logits, model(TOKENS[:, :6], use_cache=False).logits[:, 5:])
        with pytest.raises(RuntimeError, match="kvx computes no gradients"):
            logits.sum().backward()


def test_beams_go_through_a_compiled_forward():
    model = built("llama")
    model.forward = compiled(model.forward)
    assert_same_generation(model, reference=built("llama"), num_beams=3, **prompt())


def test_eager_attention_gets_dense_copies():
    model = tiny("llama", attn_implementation="eager")
    step = compiled(lambda ids, cache: model(ids, cache=cache).logits)
    cache = kvx.transformers.Cache(model.config)
    with pytest.warns(RuntimeWarning, match="kvx copies the cache"):
        logits = [step(TOKENS[:, :5], cache), *(step(TOKENS[:, [i]], cache) for i in (5, 6, 7))]
    assert_close(torch.cat(logits, 1), model(TOKENS[:, :8], use_cache=False).logits)


@pytest.mark.parametrize("format", ["int8", "kv4"])
def test_a_quantized_cache_gives_the_eager_logits(format):
    model = tiny("llama")
    step = compiled(lambda ids, cache: model(ids, cache=cache).logits)
    eager, traced = (kvx.transformers.Cache(model.config, format=format) for _ in range(2))
    for ids in TOKENS[:, :70].split([66, 1, 1, 1, 1], 1):
        assert_close(step(ids, traced), model(ids, cache=eager).logits)


@pytest.mark.parametrize(
    ("name", "options"),
    [("deepseek_v3", {}), ("llama", {"window": 8, "sink_tokens": 2, "shift": True})],
)
def test_what_needs_eager_code_breaks_the_graph(name, options):
    model = tiny(name)
    eager, traced = (filled(model, **options) for _ in range(2))
    step = torch.compile(lambda ids: model(ids, cache=traced).logits, backend="eager")
    for ids in TOKENS[:, 5:15].split(1, 1):
        assert_close(step(ids), model(ids, cache=eager).logits)
    with pytest.raises(Exception, match="shift=True, or holds latent attention"):
        compiled(lambda ids: model(ids, cache=traced).logits)(TOKENS[:, :1])


def test_an_encoder_decoder_decodes_in_one_graph():
    torch.manual_seed(0)
    sizes = {"encoder_layers": 1, "decoder_layers": 2, "d_model": 64, "vocab_size": 128}
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes)).eval()
    encoded = (model.get_encoder()(TOKENS[:, :9]).last_hidden_state,)
    cache = kvx.transformers.Cache(model.config)

    def step(ids):
        return model(decoder_input_ids=ids, encoder_outputs=encoded, cache=cache).logits

    logits = [step(TOKENS[:, :2]), *map(compiled(step), TOKENS[:, 2:6].split(1, 1))]
    expected = model(decoder_input_ids=TOKENS[:, :6], encoder_outputs=encoded, use_cache=False)
    assert_close(torch.cat(logits, 1), expected.logits)
    assert (count_graphs(), cache.dense_fallbacks) == (1, 0)


def test_a_compiled_model_matches_and_publishes():
    model, tokens = torch.compile(built("llama"), backend="eager"), torch.arange(2, 42)[None]
    model(tokens, cache=(cache := kvx.transformers.match(model, tokens)))
    kvx.transformers.publish(cache, tokens)
    assert kvx.transformers.match(model, tokens).get_seq_length() == 32


@pytest.mark.filterwarnings("ignore:kvx copies")
def test_keys_that_a_graph_returns_go_stale_with_an_edit():
    cache = filled(tiny("llama"))
    new = torch.ones(1, 2, 1, 32)
    (keys, _), _ = compiled(lambda x: (cache.update(x, x, 0), cache.update(x, x, 1)))(new)
    assert keys.shape == (1, 2, 6, 32) and torch.equal(keys[:, :, 5:].clone(), new)
    cache.crop(-1)
    with pytest.raises(RuntimeError, match="were taken before"):
        keys.clone()


@pytest.mark.parametrize(
    ("name", "strict"), [("llama", False), ("llama", True), ("mistral", False)]
)
def test_an_exported_step_grows_the_cache(name, strict):
    model = tiny(name)
    caches = [filled(model)]
    module = Function(lambda ids: model(ids, cache=caches[0]).logits, model)
    with torch.enable_grad():
        program = torch.export.export(module, (TOKENS[:, :1].clone(),), strict=strict)
    assert caches[0].get_seq_length() == 5

    file = io.BytesIO()
    torch.export.save(program, file)
    steps = [x.module() for x in (torch.export.load(file), program.run_decompositions())]
    expected = model(TOKENS[:, :20], use_cache=False).logits
    for position in [*range(5, 20), 18, 19]:
        caches[0].crop(position - caches[0].get_seq_length())
        assert_close(steps[position % 2](TOKENS[:, [position]]), expected[:, [position]])
    assert caches[0].dense_fallbacks == 0
