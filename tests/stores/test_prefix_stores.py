"""Prefixes between processes: through a folder and a real Valkey server."""

import os
import socket
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import kvx
import numpy as np
import pytest
from kvx._stores import exchange
from support import servers
from support.caches import compute
from support.model import FORMATS, contents, normal
from support.programs import need_program
from support.servers import PASSWORD
from support.stores import (
    CHUNK_BYTES,
    TOKENS,
    assert_is_prefix,
    chunk_files,
    make,
    publish,
    publish_in_another_process,
)

pytestmark = pytest.mark.filterwarnings("error:kvx goes on")


@pytest.mark.conformance
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("written", "read"), [(16, 16), (4, 1), (5, 5), (48, 48)])
def test_a_second_cache_goes_on_from_the_folder(format, written, read, tmp_path):
    if format == "kv4" and written % 16:
        written = read = 32
    publish(tmp_path, format=format, block_size=written, device="cpu")
    cache, prompt = make(str(tmp_path), format=format, block_size=read), [*TOKENS[:70], 5, 6]
    matched = cache.match(prompt)
    assert len(matched) == {16: 64, 32: 64, 1: 64, 5: 60, 48: 48}[read]
    assert contents(compute(cache, prompt, matched), 2) == contents(compute(cache, prompt), 2)


@pytest.mark.conformance
@pytest.mark.parametrize("format", FORMATS)
def test_the_cpu_goes_on_from_any_devices_prefix(format, device, tmp_path):
    publish(tmp_path, format=format, device=device)
    cache, prompt = make(tmp_path, format=format, device="cpu"), [*TOKENS[:70], 5, 6]
    matched = cache.match(prompt)
    assert len(matched) == 64
    assert contents(compute(cache, prompt, matched), 2) == contents(compute(cache, prompt), 2)


@pytest.mark.parametrize(
    "change",
    [
        {"model_id": "n"},
        {"format": "bfloat16"},
        {"value_format": "bfloat16"},
        {"rotate": True},
        {"window": 500},
        {"window": 400, "sink_tokens": 1},
        {"format": "fp8", "key_scale": 2},
    ],
    ids=str,
)
def test_whatever_changes_the_values_is_a_miss(change, tmp_path):
    for options in {}, {"format": "fp8"}, {"window": 400}:
        publish(tmp_path, **options)
    assert len(make(tmp_path, **change).match(TOKENS)) == 0


def test_keys_cover_the_salt_and_all_earlier_tokens(tmp_path):
    publish(tmp_path)
    for prompt, salt in (TOKENS, "image"), (TOKENS[16:], None), ([1, *TOKENS[1:]], None):
        assert len(make(tmp_path).match(prompt, salt=salt)) == 0
    assert len(make(tmp_path).match(TOKENS[:96])) == 80


def test_a_window_fetches_only_what_it_needs(tmp_path):
    options, tokens = {"window": [20, None], "sink_tokens": 2, "max_rollback": 4}, list(range(200))
    seq = compute(make(tmp_path, **options), tokens, chunk=200)
    seq.publish(tokens)
    cache, q = make(tmp_path, **options), normal(0, 1, 4, 32)
    matched = cache.match(tokens)
    assert len(matched) == 192 and cache.stats().used_blocks == 12 + 1 + 2
    compute(cache, tokens, matched)
    for layer in range(2):
        np.testing.assert_allclose(matched.attend(layer, q), seq.attend(layer, q), atol=2e-6)


def test_a_prefix_larger_than_the_limit_is_cut_or_spilled(tmp_path, monkeypatch):
    publish(tmp_path)
    monkeypatch.setattr(exchange, "_BATCH_CHUNKS", 2)
    for spill_dir, length in (None, 64), (tmp_path, 96):
        matched = make(tmp_path, memory_limit=4 * CHUNK_BYTES, spill_dir=spill_dir).match(TOKENS)
        assert len(matched) == length
        assert_is_prefix(matched, TOKENS)


@pytest.mark.parametrize("damage", ["flip", "cut", "grow", "empty", "swap"])
def test_a_damaged_chunk_is_a_miss_and_is_replaced(damage, tmp_path):
    publish(tmp_path)
    first, _, _, path, *_ = chunk_files(tmp_path)
    whole = path.read_bytes()
    flipped = whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]
    damaged = {"flip": flipped, "cut": whole[:-1], "grow": whole + b"x", "empty": b""}
    path.write_bytes(damaged.get(damage, first.read_bytes()))
    with pytest.warns(RuntimeWarning, match="1 of its chunks are damaged") as caught:
        matched = make(tmp_path).match(TOKENS)
    assert len(matched) == 48 and len(caught) == 1 and caught[0].filename == __file__
    assert_is_prefix(matched, TOKENS)
    publish(tmp_path)
    assert path.read_bytes()[16:] == whole[16:]  # The time of writing comes before.


def test_a_folder_keeps_to_its_limit_and_to_its_own_files(tmp_path):
    store = kvx.PrefixStore(tmp_path, size_limit=10 * CHUNK_BYTES)
    prompts = [[name] * 65 for name in range(3)]
    publish(store, prompts[0])
    publish(store, prompts[1])
    (notes := chunk_files(tmp_path)[0].parent / "notes.txt").write_text("mine")
    (abandoned := notes.parent / f"{'0' * 64}-{'0' * 32}-{'0' * 32}.{'0' * 16}.tmp").write_text(
        "half"
    )
    make(store).match(prompts[0])
    publish(store, prompts[2])
    assert [len(make(store).match(prompt)) for prompt in prompts] == [64, 16, 64]
    assert notes.exists() and not abandoned.exists()
    publish(store, list(range(500)))
    assert len(make(store).match(list(range(500)))) == 9 * 16


def test_fetching_an_end_keeps_its_start(tmp_path):
    store = kvx.PrefixStore(tmp_path, size_limit=8 * CHUNK_BYTES)
    publish(store)
    held = (cache := make(store)).match(TOKENS[:33])
    assert (len(held), len(cache.match(TOKENS))) == (32, 96)
    publish(store, [7] * 48)
    assert len(make(store).match(TOKENS)) == 64


def test_a_store_that_only_reads_warns_once_and_pins_nothing(tmp_path):
    cache = make(kvx.PrefixStore(tmp_path, size_limit=100))
    with pytest.warns(RuntimeWarning, match="less than one chunk") as caught:
        for name in range(3):
            with compute(cache, [name] * 20, cache.match([name] * 20)) as seq:
                seq.publish([name] * 20)
    assert len(caught) == 1 and cache.stats().sequences == 0


def test_many_processes_share_a_folder(tmp_path):
    def write(name):
        tokens = f"[*range(1000, 1064), *[{name}] * 200]"
        publish_in_another_process(tmp_path, {"size_limit": 30 * CHUNK_BYTES}, tokens)

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, name) for name in range(4)]
        while not all(writer.done() for writer in writers):
            assert_is_prefix(make(tmp_path).match(TOKENS), TOKENS)
    assert [writer.result() for writer in writers] == [None] * 4
    assert 20 <= len(chunk_files(tmp_path)) <= 30


def test_fsspec_urls(tmp_path):
    for url in "memory://kvx-test", f"file://{tmp_path}/a%20b":
        publish(url)
        assert len(make(url).match(TOKENS)) == 96
    assert (tmp_path / "a b").is_dir()


@pytest.fixture
def server(tmp_path):
    with servers.valkey(need_program("valkey-server", "valkey-server"), tmp_path) as started:
        yield started


@pytest.mark.ci
def test_two_processes_share_through_a_server_until_it_is_killed(server, monkeypatch):
    publish_in_another_process(server.url, {"timeout": 60})
    patient = kvx.PrefixStore(server.url, timeout=60)
    matched = make(patient).match(TOKENS)
    assert len(matched) == 96 and len(make(patient, model_id="n").match(TOKENS)) == 0
    assert_is_prefix(matched, TOKENS)

    with pytest.warns(RuntimeWarning, match="goes on without") as caught:
        store = kvx.PrefixStore(server.url.replace(PASSWORD, "wr0ng-pa55"))
        assert len(make(store).match(TOKENS)) == 0
    assert "wr0ng" not in str(caught[0].message)

    # It dies between two batches of one match.
    store = kvx.PrefixStore(server.url, timeout=3)
    get, calls = store._backend.get, []

    def get_or_die(keys, most_bytes):
        calls.append(most_bytes > 1)
        if sum(calls) == 3:
            server.kill()
        return get(keys, most_bytes)

    monkeypatch.setattr(exchange, "_BATCH_CHUNKS", 2)
    monkeypatch.setattr(store._backend, "get", get_or_die)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        matched = make(store).match(TOKENS)
        assert len(make(store).match(TOKENS)) == 0
        publish(store)
    (said,) = [str(x.message) for x in caught if x.category is RuntimeWarning]
    assert len(matched) == 64, said
    assert "goes on without the prefix store" in said and PASSWORD not in said
    assert_is_prefix(matched, TOKENS)


@pytest.mark.ci
def test_a_frozen_server_is_a_miss_and_is_then_left_alone(tmp_path):
    with servers.valkey(need_program("valkey-server", "valkey-server"), tmp_path) as server:
        publish(server.url.replace("valkey://", "REDIS://"))
        store = kvx.PrefixStore(server.url, timeout=1)
        server.freeze()
        with pytest.warns(RuntimeWarning, match="no answer within 1 s"):
            assert len(make(store).match(TOKENS)) == 0
        with pytest.raises(exchange.StoreFailure, match="a moment ago"):
            store._start(lambda backend: backend.has([]))
        publish(store)


@pytest.mark.parametrize(
    "url",
    [
        "valkey://user:hunter2@127.0.0.1:{port}",
        "redis://:hunter2%40x@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?password=hunter2",
        "redis://127.0.0.1:{port}?password=x@hunter2",
        "redis://127.0.0.1:hunter2/x@127.0.0.1:{port}",
        "redis://127.0.0.1:hunter2#x@127.0.0.1:{port}",
        "redis://:hunter2@127.0.0.1:{port}?nonsense=1",
        "valkey://:ab[hunter2]cd@127.0.0.1:{port}",
        "valkey://:hunter2\\x/y@127.0.0.1:{port}",
        "nonsense://user:hunter2@127.0.0.1:{port}",
        "redis:/:hunter2@127.0.0.1:{port}",
    ],
)
def test_no_message_holds_a_password(url):
    with socket.socket() as closed, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        closed.bind(("127.0.0.1", 0))
        try:
            store = kvx.PrefixStore(url.format(port=closed.getsockname()[1]))
            make(store).match(TOKENS)
            said = f"{store!r} {caught[0].message}"
        except ValueError as error:
            said = "".join(traceback.format_exception(error))
    assert "hunter2" not in said


def test_bad_options(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for call, error, message in [
        (lambda: make(tmp_path, model_id=None), ValueError, "prefix_store needs model_id"),
        (lambda: make(None, model_id=3), TypeError, "model_id is 3"),
        (lambda: make(None, model_id="x" * 5000), ValueError, "model_id's length"),
        (lambda: make(3), TypeError, "must be a path"),
        (lambda: make(tmp_path / "file"), ValueError, "is a file"),
        (lambda: kvx.PrefixStore(tmp_path, timeout=0), ValueError, "timeout is 0"),
        (lambda: kvx.PrefixStore(tmp_path, size_limit="big"), ValueError, "size_limit is 'big'"),
        (lambda: kvx.PrefixStore(tmp_path, key="a"), TypeError, "takes no key"),
        (lambda: kvx.PrefixStore("memory://a", size_limit=5), ValueError, "is for folders"),
    ]:
        with pytest.raises(error, match=message):
            call()
    monkeypatch.setitem(sys.modules, "valkey", None)
    with pytest.raises(ModuleNotFoundError, match=r"\.\[valkey\]"):
        make("valkey://127.0.0.1:1")
    with pytest.warns(RuntimeWarning, match="less than one chunk"):
        publish(kvx.PrefixStore(tmp_path, size_limit=100))
    assert os.listdir(tmp_path) == ["file"]
