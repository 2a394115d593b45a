"""entries, size, delete and ttl, in every kind of store."""

import contextlib
import os
import shutil
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path

import fsspec
import kvx
import pytest
import valkey
from golden import make as golden
from support import servers
from support.caches import compute
from support.paths import ROOT
from support.programs import need_program
from support.stores import CHUNK_BYTES, TOKENS, as_format_1, chunk_files, hit, make, publish

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PREFIX_BYTES = 6 * CHUNK_BYTES
TENANTS = ("m", "alice"), ("m", "bob"), ("n", "alice"), ("m", None)
WITH_SERVERS = [pytest.param(kind, marks=pytest.mark.ci) for kind in ("valkey", "cluster", "s3")]


class Files:
    """What a store holds, as seen without kvx."""

    def __init__(self, location, system, root, options):
        self.location, self.options = location, options
        self._system, self._root = system, root

    def read(self):
        self._system.invalidate_cache()
        paths = [x for x in self._system.find(self._root) if len(os.path.basename(x)) >= 64]
        return {os.path.basename(path): self._system.cat_file(path) for path in paths}

    def add_old(self, name, data):
        parent = f"{self._root}/kvx-chunks-1/{name[:2] if isinstance(self.location, Path) else ''}"
        self._system.pipe_file(os.path.join(parent, name), data)


class Keys:
    def __init__(self, urls):
        self.location, self.options = urls[0], {}
        self._admins = [valkey.from_url(url) for url in urls]

    def read(self):
        return {x.decode()[6:]: admin.get(x) for admin in self._admins for x in admin.keys("*")}

    def add_old(self, name, data):
        for admin in self._admins:
            with contextlib.suppress(valkey.ResponseError):  # Another shard has that slot.
                admin.set(f"kvx:1:{name}", data)

    def clear(self):
        for admin in self._admins:
            admin.flushall()


@pytest.fixture(scope="module", params=["folder", "memory", *WITH_SERVERS])
def make_place(request, tmp_path_factory):
    """Gives a function that returns an empty store of one kind."""
    folder, local = tmp_path_factory.mktemp("store"), fsspec.filesystem("file", auto_mkdir=True)

    def files(scheme, options):
        root = f"bucket/{uuid.uuid4().hex}"
        return Files(f"{scheme}://{root}", fsspec.filesystem(scheme, **options), root, options)

    def keys(shards):
        (place := Keys([shard.url for shard in shards])).clear()
        return place

    if request.param == "folder":
        yield lambda: Files(path := folder / uuid.uuid4().hex, local, str(path), {})
    elif request.param == "memory":
        yield lambda: files("memory", {})
    elif request.param == "s3":
        with servers.s3(need_program("weed", "seaweedfs"), folder) as server:
            yield lambda: files("s3", server.options)
    elif request.param == "valkey":
        with servers.valkey(need_program("valkey-server", "valkey-server"), folder) as server:
            yield lambda: keys([server])
    else:
        with servers.valkey_cluster(
            need_program("valkey-server", "valkey-server"), folder
        ) as shards:
            yield lambda: keys(shards)


@pytest.fixture
def place(make_place):
    return make_place()


def store_at(place, **options):
    return kvx.PrefixStore(place.location, timeout=60, **place.options, **options)


def fill(store):
    for model_id, salt in TENANTS:
        publish(store, salt=salt, model_id=model_id)


def hits(store):
    return [hit(store, salt=salt, model_id=model_id) // 96 for model_id, salt in TENANTS]


def test_entries_and_size(place):
    store = store_at(place)
    assert (store.entries(), store.size(), store.delete()) == ([], 0, 0)
    fill(store)
    entries = store_at(place).entries()
    assert [(x.model_id, x.chunks, x.bytes, x.version) for x in entries] == [
        (model_id, 6, PREFIX_BYTES, 2) for model_id in "mmmn"
    ]
    assert len({entry.salt_hash for entry in entries}) == 3
    for entry in entries:
        assert (
            not entry.last_used or abs(datetime.now(timezone.utc) - entry.last_used).seconds < 600
        )
    held = place.read()
    assert store.size() == sum(map(len, held.values())) == 4 * PREFIX_BYTES
    for salt in b"alice", b"alice".hex().encode():
        assert not any(salt in name.encode() + data for name, data in held.items())


@pytest.mark.parametrize(
    ("chosen", "left"),
    [
        ({"salt": "alice"}, [0, 1, 0, 1]),
        ({"model_id": "m"}, [0, 0, 1, 0]),
        ({"model_id": "m", "salt": b"alice"}, [0, 1, 1, 1]),
        ({"salt": None}, [1, 1, 1, 0]),
        ({"salt": "*"}, [1, 1, 1, 1]),
        ({}, [0, 0, 0, 0]),
    ],
    ids=str,
)
def test_delete_leaves_no_byte_of_its_own_and_all_of_the_others(place, chosen, left):
    store, kept, in_memory = store_at(place), {}, []
    for (model_id, salt), is_left in zip(TENANTS, left, strict=True):
        before = place.read()
        cache = make(store, model_id=model_id)
        compute(cache, TOKENS).publish(TOKENS, salt=salt)
        in_memory.append(cache)
        kept |= {
            name: data for name, data in place.read().items() if is_left and name not in before
        }
    running = in_memory[0].match(TOKENS, salt="alice")
    assert store_at(place).delete(**chosen) == left.count(0) * PREFIX_BYTES
    assert place.read() == kept and hits(store) == left
    assert [cache.stats().prefix_blocks // 6 for cache in in_memory] == left
    compute(in_memory[0], TOKENS, running).publish(TOKENS, salt="alice")
    assert hit(store, salt="alice") == 96


def test_chunks_of_format_1_hit_until_their_owner_is_deleted(place):
    store = store_at(place)
    fill(store)
    old = [as_format_1(name, data) for name, data in place.read().items()]
    store.delete()
    for name, data in old:
        place.add_old(name, data)
    old_bytes = sum(len(data) for _, data in old)
    (entry,) = store.entries()
    assert (entry.version, entry.model_id, entry.chunks, entry.bytes) == (1, None, 24, old_bytes)
    assert hits(store) == [1, 1, 1, 1]

    for chosen, left in [
        ({"model_id": "n.kvx2-0123456789abcdef", "salt": "alice"}, [1, 1, 0, 1]),
        ({"salt": "bob"}, [1, 0, 0, 1]),
        ({"model_id": "m"}, [0, 0, 0, 0]),
    ]:
        with pytest.warns(RuntimeWarning, match=f"{old_bytes:,} bytes .* their bytes remain"):
            assert store.delete(**chosen) == 0
        assert hits(store_at(place)) == left
    publish(store, salt="bob")
    assert hits(store) == [0, 1, 0, 0] and store.size() == old_bytes + PREFIX_BYTES
    assert store.delete(model_id=None) == old_bytes
    assert len(place.read()) == 6 and hits(store) == [0, 1, 0, 0]


def test_chunks_expire(place):
    publish(store_at(place, ttl="1 Day"), salt="patient")
    assert hit(store_at(place, ttl=timedelta(hours=1)), salt="patient") == 96
    store_at(place).delete()
    store = store_at(place, ttl=0.3)
    publish(store, salt="alice")
    publish(store, salt="bob")
    time.sleep(0.35)
    assert hit(store, salt="alice") == 0
    assert store.size() == 0 and place.read() == {}


def test_each_call_lists_the_store_once(place, monkeypatch):
    store = store_at(place, ttl="1h")
    fill(store)
    scan, listings = store._backend.scan, []

    def counted_scan():
        listings.append(None)
        return scan()

    monkeypatch.setattr(store._backend, "scan", counted_scan)
    assert [entry.bytes for entry in store.entries()] == [PREFIX_BYTES] * 4
    assert store.size() == 4 * PREFIX_BYTES
    assert store.delete() == 4 * PREFIX_BYTES
    assert len(listings) == 3


def age(folder, seconds):
    for path in chunk_files(folder):
        earlier = path.stat().st_mtime_ns - seconds * 10**9
        os.utime(path, ns=(earlier, earlier))


def test_a_use_renews_a_chunk_and_a_writer_removes_the_expired(tmp_path):
    fill(tmp_path)
    age(tmp_path, 2400)
    assert hit(kvx.PrefixStore(tmp_path, ttl="1h"), salt="bob") == 96
    age(tmp_path, 2400)
    publish(kvx.PrefixStore(tmp_path, ttl="60 minutes"), salt="carol")
    assert len(chunk_files(tmp_path)) == 12 and hits(tmp_path) == [0, 1, 0, 0]


def test_both_formats_share_a_folders_limit_and_a_mark_outlasts_eviction(tmp_path):
    shutil.copytree(ROOT / "tests/golden/1/kvx-chunks-1", tmp_path / "kvx-chunks-1")
    store = kvx.PrefixStore(tmp_path, size_limit=8 * CHUNK_BYTES)
    with pytest.warns(RuntimeWarning, match="format 1"):
        store.delete(salt="salt")
    for name in range(3):
        publish(store, [name] * 100)
    assert store.size() <= 8 * CHUNK_BYTES and [x.version for x in store.entries()] == [2]
    shutil.copytree(ROOT / "tests/golden/1", tmp_path, dirs_exist_ok=True)
    assert len(golden.make_cache(prefix_store=store).match(golden.TOKENS, salt="salt")) == 0


def test_a_delete_under_another_name_and_limit_evicts_nothing_and_reaches_memory(tmp_path):
    shutil.copytree(ROOT / "tests/golden/1", folder := tmp_path / "store")
    (tmp_path / "link").symlink_to(folder)
    fill(folder)
    cache = make(folder)
    assert len(cache.match(TOKENS, salt="alice")) == 96
    with pytest.warns(RuntimeWarning, match="format 1"):
        kvx.PrefixStore(tmp_path / "link", size_limit=100).delete(salt="alice")
    assert hits(folder) == [0, 1, 0, 1] and len(cache.match(TOKENS, salt="alice")) == 0


def test_the_golden_chunks_of_format_2(tmp_path):
    store = kvx.PrefixStore(shutil.copytree(ROOT / "tests/golden/2", tmp_path / "store"))
    cache = golden.make_cache(prefix_store=store)
    matched, seq = cache.match(golden.TOKENS, salt="salt"), golden.make_sequence(cache)
    assert len(matched) == 16
    assert memoryview(matched.read(0)[0]) == memoryview(seq.read(0, 0, 16)[0])
    (entry,) = store.entries()
    assert (entry.model_id, entry.chunks) == ("golden/modèle", 3)
    assert store.delete(model_id="golden/modèle", salt="salt") == entry.bytes


def test_delete_takes_a_dead_writers_file_frames_and_a_pools_own_salts(tmp_path):
    publish(tmp_path, salt="alice", format="kv4")
    cache = make(tmp_path)
    compute(cache, TOKENS).publish(TOKENS, salt=b"alice\0kvx:autocast")
    shutil.copy(first := chunk_files(tmp_path)[0], f"{first}.{'0' * 16}.tmp")
    size = sum(path.stat().st_size for path in chunk_files(tmp_path))
    assert kvx.PrefixStore(tmp_path).delete(salt="alice") == size
    assert chunk_files(tmp_path) == [] and cache.stats().used_bytes == 0


def test_deleting_beside_readers_and_writers(place):
    store = store_at(place)
    publish(store, salt="bob")

    def use():
        for _ in range(6):
            publish(store, salt="alice")
            hit(store, salt="alice")
            assert hit(store, salt="bob") == 96

    with ThreadPoolExecutor(2) as pool:
        users = [pool.submit(use) for _ in range(2)]
        while not all(user.done() for user in users):
            store.delete(salt="alice")
            store.entries()
            time.sleep(0.005)
    assert [user.result() for user in users] == [None] * 2
    store.delete(salt="alice")
    assert store.size() == PREFIX_BYTES


def test_chunks_that_are_deleted_while_they_are_read_do_not_stay_in_memory(tmp_path, monkeypatch):
    store = kvx.PrefixStore(tmp_path)
    publish(store, salt="alice")
    import_chunks = kvx._core.import_chunks

    def delete_first(*arguments):
        store.delete(salt="alice")
        return import_chunks(*arguments)

    monkeypatch.setattr(kvx._core, "import_chunks", delete_first)
    assert hit(store, salt="alice") == 0


def test_a_store_that_fails_raises_without_its_password():
    (port,) = servers.free_ports(1)
    store = kvx.PrefixStore(f"valkey://:hunter2@127.0.0.1:{port}")
    cache = make(store)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compute(cache, TOKENS).publish(TOKENS)
    for call in store.entries, store.size, store.delete:
        with pytest.raises(
            OSError, match=f"{call.__name__}: cannot use the prefix store"
        ) as raised:
            call()
        assert "hunter2" not in str(raised.value)
    assert cache.stats().prefix_blocks == 0


def test_bad_arguments(tmp_path):
    for ttl in 0, -1, float("nan"), "soon", "5 fortnights", "1e99", "200000d", "5ms":
        with pytest.raises(ValueError, match="ttl is"):
            kvx.PrefixStore(tmp_path, ttl=ttl)
    with pytest.raises(TypeError, match="ttl is True"):
        kvx.PrefixStore(tmp_path, ttl=True)
    for name in "salt", "model_id":
        with pytest.raises(TypeError, match=f"delete: {name} is 3"):
            kvx.PrefixStore(tmp_path).delete(**{name: 3})
