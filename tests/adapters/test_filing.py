"""Keys are published and saved only under the ids and the model that made them."""

import copy
import os
import pickle

import kvx
import mlx.core as mx
import peft
import pytest
import torch
from mlx.utils import tree_map
from mlx_lm.generate import BatchGenerator
from mlx_lm.tuner.lora import LoRALinear
from support import tiny_mlx
from support.tiny_models import COMMON, GROUPED, assert_same_generation, built

TOKENS = list(range(2, 72))
EDITED = [*TOKENS[:20], *range(100, 120), *TOKENS[40:]]
PROMPT = torch.tensor([TOKENS])

pytestmark = pytest.mark.filterwarnings("error:kvx")


class Transformers:
    adapter = kvx.transformers
    array = staticmethod(torch.tensor)

    @staticmethod
    def model():
        return built("llama")

    @staticmethod
    def new_cache(model):
        return kvx.transformers.Cache(model.config)

    @staticmethod
    def length(cache):
        return cache.get_seq_length()

    @staticmethod
    def drop(cache, count):
        cache.crop(-count)

    @staticmethod
    def embedded(model, tokens):
        return {"inputs_embeds": 2 * model.get_input_embeddings()(torch.tensor([tokens]))}

    @staticmethod
    def replace_weights(model):
        model.load_state_dict(built("llama", seed=1).state_dict())

    @staticmethod
    def replace_weight_with_its_copy(model):
        attention = model.model.layers[1].self_attn
        attention.k_proj = copy.deepcopy(attention.k_proj)

    @staticmethod
    def write_in_place(model):
        model.model.layers[1].self_attn.k_proj.weight.data.mul_(2)

    @staticmethod
    def change_one_value(model):
        with torch.no_grad():
            model.model.layers[1].self_attn.k_proj.weight[3, 5] += 1

    @staticmethod
    def add_adapter(model):
        peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))

    @staticmethod
    def change_setting(model):
        model.config.a_setting = 3


class MlxLm:
    adapter = kvx.mlx_lm
    array = staticmethod(mx.array)
    new_cache = staticmethod(kvx.mlx_lm.make_prompt_cache)

    @staticmethod
    def model():
        return copy.deepcopy(tiny_mlx.tiny("llama"))

    @staticmethod
    def length(cache):
        return cache[0].offset

    @staticmethod
    def drop(cache, count):
        for layer in cache:
            layer.trim(count)

    @staticmethod
    def embedded(model, tokens):
        ids = mx.array([tokens])
        return {"inputs": ids, "input_embeddings": 2 * model.model.embed_tokens(ids)}

    @staticmethod
    def replace_weights(model):
        model.update(tree_map(lambda weight: 2 * weight, model.parameters()))

    @staticmethod
    def replace_weight_with_its_copy(model):
        model.layers[1].self_attn.k_proj.weight = model.layers[1].self_attn.k_proj.weight + 0

    @staticmethod
    def write_in_place(model):
        model.layers[1].self_attn.k_proj.weight[:] *= 2

    @staticmethod
    def change_one_value(model):
        projection = model.layers[1].self_attn.k_proj
        projection.weight = projection.weight.at[3, 5].add(1)

    @staticmethod
    def add_adapter(model):
        model.layers[1].self_attn.k_proj = LoRALinear.from_base(model.layers[1].self_attn.k_proj)

    @staticmethod
    def change_setting(model):
        model.args.a_setting = 3


both_hosts = pytest.mark.parametrize("host", [Transformers, MlxLm])
all_changes = pytest.mark.parametrize(
    "change",
    ["replace_weights", "write_in_place", "change_one_value", "add_adapter", "change_setting"],
)


def feed(host, model, cache, tokens):
    model(host.array([tokens]), cache=cache)
    return cache


def hit(host, model, tokens=TOKENS, **options):
    return host.length(host.adapter.match(model, tokens, **options))


@both_hosts
def test_other_ids_are_refused(host, tmp_path):
    model = host.model()
    cache = feed(host, model, host.adapter.match(model, EDITED), TOKENS)
    with pytest.raises(ValueError, match="token 20 has the id 100, but the model was fed 22"):
        host.adapter.publish(cache, EDITED)
    plain = feed(host, model, host.new_cache(model), TOKENS)
    with pytest.raises(ValueError, match="save: token 20 has the id 100"):
        host.adapter.save(model, plain, tmp_path / "a", EDITED)
    assert hit(host, model, EDITED) == 0 and not os.listdir(tmp_path)


@both_hosts
def test_an_edit_after_a_rollback_is_published_under_its_own_ids(host):
    model = host.model()
    cache = feed(host, model, host.adapter.match(model, TOKENS), TOKENS)
    host.drop(cache, 50)
    for token in EDITED[20:] * 2:
        feed(host, model, cache, [token])
    with pytest.raises(ValueError, match="token 20 has the id 22"):
        host.adapter.publish(cache, TOKENS)
    host.adapter.publish(cache, EDITED + EDITED[20:])
    assert (hit(host, model, EDITED + EDITED[20:]), hit(host, model)) == (112, 16)


@both_hosts
def test_a_caller_may_reuse_its_tensor_of_ids(host):
    model, ids = host.model(), host.array([[0]])
    cache = host.adapter.match(model, TOKENS)
    for token in TOKENS[:17]:
        ids[0, 0] = token
        model(ids, cache=cache)
    host.adapter.publish(cache, TOKENS[:17])
    assert hit(host, model) == 16


@both_hosts
def test_embeddings_are_published_only_with_a_salt(host):
    model = host.model()
    for salt in None, "these embeddings":
        cache = host.adapter.match(model, TOKENS, salt=salt)
        feed(host, model, cache, TOKENS[:35])
        model(**host.embedded(model, TOKENS[35:]), cache=cache)
        if salt:
            host.adapter.publish(cache, TOKENS)
        else:
            with pytest.warns(RuntimeWarning, match="only 35 of 70 tokens.*embeddings.*salt"):
                host.adapter.publish(cache, TOKENS)
        assert hit(host, model, salt=salt) == (64 if salt else 32)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("attention_mask", (torch.arange(70)[None] != 40).long()),
        ("position_ids", torch.arange(70)[None] + 9 * (torch.arange(70) >= 40)),
        ("attention_mask", torch.ones(1, 1, 70, 70, dtype=torch.bool)),
        ("token_type_ids", torch.zeros_like(PROMPT)),
    ],
)
def test_tokens_that_depend_on_other_inputs_are_not_published(name, value):
    model = built("gpt2")
    model(PROMPT, **{name: value}, cache=(cache := kvx.transformers.match(model, PROMPT)))
    with pytest.warns(RuntimeWarning, match="padding, positions, token types or embeddings"):
        kvx.transformers.publish(cache, PROMPT)
    is_usual_at_first = value.ndim == 2 and name != "token_type_ids"
    assert hit(Transformers, model) == (32 if is_usual_at_first else 0)


@both_hosts
@all_changes
@pytest.mark.parametrize("fed_before", [0, 35])
def test_keys_from_a_changed_model_are_not_published(host, change, fed_before, tmp_path):
    model = host.model()
    cache = host.adapter.match(model, TOKENS, prefix_store=tmp_path)
    if fed_before:
        feed(host, model, cache, TOKENS[:fed_before])
    getattr(host, change)(model)
    feed(host, model, cache, TOKENS[fed_before:])
    with pytest.warns(RuntimeWarning, match="have changed since the cache was made"):
        host.adapter.publish(cache, TOKENS)
    with pytest.raises(ValueError, match="a model that did not make them"):
        host.adapter.save(model, cache, tmp_path / "snapshot")
    assert hit(host, host.model(), prefix_store=tmp_path) <= fed_before
    assert hit(host, model, prefix_store=tmp_path) == 0


@both_hosts
@all_changes
def test_a_snapshot_is_not_saved_under_a_model_that_changed_afterwards(host, change, tmp_path):
    model = host.model()
    cache = feed(host, model, host.new_cache(model), TOKENS)
    host.adapter.save(host.model(), cache, tmp_path / "under an equal model")
    other = host.model()
    getattr(host, change)(other)
    with pytest.raises(ValueError, match="not the model that filled the cache"):
        host.adapter.save(other, cache, tmp_path / "a")
    getattr(host, change)(model)
    with pytest.raises(ValueError, match="or it has changed since"):
        host.adapter.save(model, cache, tmp_path / "a")


@both_hosts
@all_changes
def test_reused_tokens_are_not_continued_by_a_changed_model(host, change):
    model = host.model()
    host.adapter.publish(feed(host, model, host.adapter.match(model, TOKENS), TOKENS), TOKENS)
    cache = host.adapter.match(model, TOKENS)
    getattr(host, change)(model)
    with pytest.raises(ValueError, match="64 reused tokens are not this model's"):
        feed(host, model, cache, TOKENS[64:])
    assert host.length(cache) == 64


@both_hosts
def test_a_change_that_alters_no_key_stops_nothing(host):
    model = host.model()
    cache = feed(host, model, host.adapter.match(model, TOKENS), TOKENS[:35])
    host.replace_weight_with_its_copy(model)
    host.adapter.publish(feed(host, model, cache, TOKENS[35:]), TOKENS)
    assert hit(host, model) == 64


@both_hosts
def test_keys_are_published_under_their_model_after_it_has_been_replaced(host, tmp_path):
    model = host.model()
    cache = feed(host, model, host.adapter.match(model, TOKENS, prefix_store=tmp_path), TOKENS)
    host.replace_weights(model)
    host.adapter.publish(cache, TOKENS)
    assert hit(host, host.model(), prefix_store=tmp_path) == 64


@both_hosts
def test_a_given_id_is_not_taken_for_other_weights(host):
    model = host.model()
    for salt in None, "first weights":
        cache = host.adapter.match(model, TOKENS, model_id="mine", salt=salt)
        host.adapter.publish(feed(host, model, cache, TOKENS), TOKENS)
    assert hit(host, model, model_id="mine") == 64
    host.replace_weights(model)
    with pytest.warns(RuntimeWarning, match="shares nothing under the model_id 'mine'"):
        assert hit(host, model, model_id="mine") == 0
    with pytest.warns(RuntimeWarning, match="shares nothing under the model_id 'mine'"):
        assert hit(host, model, model_id="mine", salt="first weights") == 0
    assert hit(host, model, model_id="mine", salt="second weights") == 0


def with_two_adapters():
    model = peft.get_peft_model(built("llama"), peft.LoraConfig(init_lora_weights=False))
    model.add_adapter("second", peft.LoraConfig(init_lora_weights=False))
    return model.eval()


def test_an_adapter_that_is_switched_for_one_step_and_back():
    model = with_two_adapters()
    cache = feed(Transformers, model, kvx.transformers.match(model, TOKENS), TOKENS[:40])
    with model.disable_adapter():
        feed(Transformers, model, cache, TOKENS[40:41])
    feed(Transformers, model, cache, TOKENS[41:])
    with pytest.warns(RuntimeWarning, match="only 40 of 70 tokens"):
        kvx.transformers.publish(cache, TOKENS)


@pytest.mark.parametrize("salt", [None, "a tenant"])
def test_adapters_that_a_call_chooses(salt):
    model, inputs = with_two_adapters(), {"input_ids": PROMPT, "max_new_tokens": 3}
    cache = kvx.transformers.match(model, PROMPT, salt=salt)
    assert_same_generation(model, cache, **inputs, adapter_names=["second"])
    with pytest.warns(RuntimeWarning, match=r"chooses its own adapters, \['second'\]"):
        kvx.transformers.publish(cache, PROMPT)
    # The same cache then serves the default adapter, whose prefix the second must not use.
    assert_same_generation(model, cache, **inputs)
    kvx.transformers.publish(cache, PROMPT)
    cache = kvx.transformers.match(model, PROMPT, salt=salt)
    assert cache.get_seq_length() == 64
    assert_same_generation(model, cache, **inputs, adapter_names=["second"])


def test_decode_steps_under_another_adapter_are_not_saved(tmp_path):
    model = with_two_adapters()
    cache = feed(Transformers, model, Transformers.new_cache(model), TOKENS)
    model.set_adapter("second")
    feed(Transformers, model, cache, [5])
    model.set_adapter("default")
    with pytest.raises(ValueError, match="have changed since the cache was made"):
        kvx.transformers.save(model, cache, tmp_path / "a")


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_an_adapter_that_is_not_active_stops_nothing(tmp_path):
    model = built("llama")
    model.add_adapter(peft.LoraConfig(), "first")
    cache = feed(
        Transformers, model.eval(), kvx.transformers.match(model, TOKENS, model_id="m"), TOKENS
    )
    model.add_adapter(peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "idle")
    model.set_adapter("first")
    kvx.transformers.publish(feed(Transformers, model.eval(), cache, [5]), TOKENS)
    assert hit(Transformers, model, model_id="m") == 64


def test_token_types_that_the_model_does_not_read_stop_nothing():
    model = built("llama")
    cache = kvx.transformers.match(model, TOKENS)
    model(PROMPT, token_type_ids=torch.zeros_like(PROMPT), cache=cache)
    kvx.transformers.publish(cache, TOKENS)
    assert hit(Transformers, model) == 64


def test_keys_under_dropout_are_not_published_in_mlx():
    model = MlxLm.model()
    attention = model.layers[0].self_attn
    attention.k_proj = LoRALinear.from_base(attention.k_proj, dropout=0.5)
    model.train()
    cache = feed(MlxLm, model, kvx.mlx_lm.match(model, TOKENS), TOKENS)
    with pytest.warns(RuntimeWarning, match="training mode"):
        kvx.mlx_lm.publish(cache, TOKENS)


@both_hosts
def test_a_text_that_is_fed_from_its_start_again_is_noticed(host, tmp_path):
    model = host.model()
    cache = feed(host, model, host.new_cache(model), TOKENS[:40])
    host.adapter.save(model, cache, tmp_path / "a", TOKENS[:40])
    with pytest.raises(ValueError, match="holds its first 40 tokens already"):
        feed(host, model, host.adapter.load(model, tmp_path / "a"), TOKENS[:16])
    with pytest.warns(RuntimeWarning, match="holds its first 40 tokens already"):
        feed(host, model, copy.deepcopy(cache), TOKENS)
    # A text that only repeats itself is no mistake.
    assert host.length(feed(host, model, cache, TOKENS[:40] * 2)) == 120


def test_keys_under_dropout_are_not_published():
    model = built("gpt2").train()
    cache = kvx.transformers.match(model, TOKENS)
    with pytest.warns(RuntimeWarning, match="kvx copies"):
        feed(Transformers, model, cache, TOKENS)
    with pytest.warns(RuntimeWarning, match="training mode"):
        kvx.transformers.publish(cache, TOKENS)


VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.PromptTuningConfig(**VIRTUAL), "adds virtual tokens"),
        (peft.PrefixTuningConfig(**VIRTUAL), "adds virtual tokens"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "on by tokens"),
    ],
)
def test_adapters_whose_keys_do_not_follow_from_the_ids_are_refused(config, cause):
    with pytest.raises(ValueError, match=cause):
        kvx.transformers.match(peft.get_peft_model(built("llama"), config), TOKENS)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", GROUPED | {"is_causal": False}),
        ("gemma3_text", GROUPED | {"use_bidirectional_attention": True}),
        ("bert", COMMON | {"intermediate_size": 8}),
        ("rembert", COMMON | {"intermediate_size": 8}),
    ],
)
def test_models_that_are_not_causal_are_refused(name, settings):
    with pytest.raises(ValueError, match="not causal"):
        kvx.transformers.match(built(name, settings), TOKENS)


@pytest.mark.parametrize(("name", "is_decoder"), [("gpt_neox", False), ("bert", True)])
def test_causal_models_are_not_taken_for_such(name, is_decoder):
    model = built(name, COMMON | {"intermediate_size": 8, "is_decoder": is_decoder})
    assert hit(Transformers, model) == 0


def test_a_longer_input_than_was_matched_is_not_published_with_rescaled_keys():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    model = built("llama", GROUPED | {"rope_parameters": rope, "max_position_embeddings": 50})
    cache = feed(Transformers, model, kvx.transformers.match(model, TOKENS[:40]), TOKENS)
    kvx.transformers.publish(cache, TOKENS[:40])
    assert hit(Transformers, model, TOKENS[:40]) == 0


@both_hosts
def test_the_model_is_left_as_it_was(host):
    model = host.model()
    before = pickle.dumps(model)
    host.adapter.publish(feed(host, model, host.adapter.match(model, TOKENS), TOKENS), TOKENS)
    assert pickle.dumps(model) == before


def test_each_row_of_an_mlx_batch_publishes_under_its_own_salt():
    model, prompts, salts = MlxLm.model(), [TOKENS[:40], EDITED[:55]], ["alice", "bob"]
    caches = [kvx.mlx_lm.match(model, x, salt=salt) for x, salt in zip(prompts, salts, strict=True)]
    generator, finished = BatchGenerator(model), {}
    uids = generator.insert(prompts, [20, 3], caches=caches)
    answers = {uid: [] for uid in uids}
    while responses := generator.next_generated():
        for response in responses:
            answers[response.uid].append(response.token)
            if response.finish_reason:
                finished[response.uid] = response.prompt_cache
    texts = [tokens + answers[uid] for tokens, uid in zip(prompts, uids, strict=True)]
    with pytest.raises(ValueError, match="token 20 has the id"):
        kvx.mlx_lm.publish(finished[uids[0]], prompts[1])
    for uid, text in zip(uids, texts, strict=True):
        kvx.mlx_lm.publish(finished[uid], text)
    hits = [[hit(MlxLm, model, text, salt=salt) for salt in (*salts, None)] for text in texts]
    assert hits == [[48, 16, 0], [16, 48, 0]]


@both_hosts
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"memory_limit": "1MiB"}, {"memory_limit": 2**20}),
        ({"format": "INT8"}, {"key_format": "int8", "value_format": ["int8", "int8"]}),
        ({"format": torch.float32}, {}),
        ({"format": "int4"}, {"format": "int4", "exact_tokens": [4, 32], "rotate": True}),
        ({"block_size": 16, "device": "cpu", "window": None, "sparse": False}, {}),
        ({"sparse": True}, {"sparse": kvx.Sparse()}),
    ],
)
def test_options_that_mean_the_same_share_their_prefixes(host, first, second):
    model = host.model()
    cache = feed(host, model, host.adapter.match(model, TOKENS, **first), TOKENS)
    host.adapter.publish(cache, TOKENS)
    assert hit(host, model, **second) == 64
    assert hit(host, model, **second, model_id=host.adapter.model_id(model)) == 64
    assert hit(host, model, **second, max_rollback=3) == 0


@both_hosts
def test_folders_that_are_the_same_share_their_memory(host, tmp_path):
    model = host.model()
    spellings = [
        {"spill_dir": tmp_path, "prefix_store": tmp_path},
        {"spill_dir": f"{tmp_path}/", "prefix_store": f"file://{tmp_path}/."},
        {"spill_dir": tmp_path, "prefix_store": kvx.PrefixStore(tmp_path, size_limit="10 GiB")},
    ]
    caches = [host.adapter.match(model, TOKENS, **options) for options in spellings]
    feed(host, model, caches[0], TOKENS)
    host.length(caches[0])
    used = {(x if host is Transformers else x[0]).stats().used_bytes for x in caches}
    assert len(used) == 1 and used != {0}
