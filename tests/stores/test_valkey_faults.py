"""A real Valkey server that is full, refuses, or has one connection to give."""

import gc
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import kvx
import pytest
import valkey
from kvx._stores import exchange
from support import servers
from support.programs import need_program
from support.stores import (
    TOKENS,
    assert_is_unusable,
    hit,
    one_warning,
    publish,
    round_trip,
    run_in_fork,
)

pytestmark = [pytest.mark.ci, pytest.mark.filterwarnings("error:kvx goes on")]


def start(folder, *settings):
    return servers.valkey(need_program("valkey-server", "valkey-server"), folder, *settings)


@pytest.fixture
def url(tmp_path):
    with start(tmp_path) as server:
        yield server.url


@pytest.fixture
def admin(url):
    with valkey.from_url(url) as client:
        yield client


def test_a_full_server_still_gives_hits(url, admin):
    store = kvx.PrefixStore(url)
    publish(store)
    admin.config_set("maxmemory", 1)
    assert_is_unusable(store, "used memory > 'maxmemory'.")
    assert hit(store) == 96


def test_refused_chunks_are_freed_without_a_garbage_collection(url, admin, monkeypatch):
    class Chunk(bytearray):
        """Unlike bytes, this can have a weak reference."""

    export, exported = kvx._core.export_chunk, []

    def export_and_watch(*arguments):
        chunk = Chunk(export(*arguments))
        exported.append(weakref.ref(chunk))
        return memoryview(chunk)

    monkeypatch.setattr(kvx._core, "export_chunk", export_and_watch)
    admin.config_set("maxmemory", 1)
    threads = set(threading.enumerate())
    gc.disable()
    try:
        with one_warning("maxmemory"):
            publish(url)
        for thread in set(threading.enumerate()) - threads:
            thread.join()
        assert [chunk() for chunk in exported] == [None] * 6
    finally:
        gc.enable()


def test_a_replica_still_gives_hits(url, admin):
    store = kvx.PrefixStore(url)
    publish(store)
    with socket.socket() as silent_primary:
        silent_primary.bind(("127.0.0.1", 0))
        admin.replicaof(*silent_primary.getsockname())
        assert_is_unusable(store, "read only replica")
        assert hit(store) == 96


def test_a_server_that_quotes_the_command_back(tmp_path):
    with start(tmp_path, "--rename-command", "SET", "") as server:
        assert_is_unusable(kvx.PrefixStore(server.url), "unknown command 'SET'")


def login(url, admin, *commands):
    """Returns a store whose user may run only these commands, on kvx's keys."""
    admin.execute_command("ACL", "SETUSER", "limited", "on", f">{servers.PASSWORD}", "~kvx:*")
    admin.execute_command("ACL", "SETUSER", "limited", *[f"+{name}" for name in commands])
    return kvx.PrefixStore(url.replace("//:", "//limited:"))


@pytest.mark.parametrize("lacking", ["touch", "getrange", "set"])
def test_a_user_who_lacks_a_command(lacking, url, admin):
    store = login(url, admin, *{"touch", "getrange", "set"} - {lacking})
    assert_is_unusable(store, f"'{lacking}' command")


def test_a_user_who_may_not_delete_overwrites_a_damaged_chunk(url, admin):
    store = login(url, admin, "touch", "getrange", "set")
    publish(store, TOKENS[:17])
    admin.setrange(*admin.keys(), 100, b"xx")
    with one_warning("cannot be removed"):
        assert hit(store) == 0
    assert round_trip(store) == 96


def test_a_wrong_login_or_database(url):
    assert_is_unusable(kvx.PrefixStore(url.replace(servers.PASSWORD, "wr0ng")), "Authentication")
    assert_is_unusable(kvx.PrefixStore(f"valkey://{url.partition('@')[2]}"), "Authentication")
    assert_is_unusable(kvx.PrefixStore(f"{url}?db=99"), "out of range")


@pytest.mark.parametrize(("command", "value"), [("LPUSH", "item"), ("SET", "")])
def test_a_key_that_holds_no_chunk_is_replaced(command, value, url, admin):
    publish(url, TOKENS[:33])
    first_keys = set(admin.keys())
    publish(url)
    for key in set(admin.keys()) - first_keys:
        admin.delete(key)
        admin.execute_command(command, key, value)
    with one_warning("4 of its chunks are damaged, and were removed"):
        assert hit(url) == 32
    assert round_trip(url) == 96


def test_a_cluster_of_one_shard_replaces_damaged_chunks(tmp_path):
    settings = "--cluster-enabled", "yes", "--cluster-port", str(*servers.free_ports(1))
    with start(tmp_path, *settings) as server, valkey.from_url(server.url) as admin:
        assert_is_unusable(kvx.PrefixStore(server.url), "CLUSTERDOWN")
        admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        for _ in range(600):
            if b"cluster_state:ok" in admin.execute_command("CLUSTER", "INFO"):
                break
            time.sleep(0.1)
        publish(server.url)
        for key in admin.keys("*"):
            admin.setrange(key, 100, b"xx")
        with one_warning("6 of its chunks are damaged, and were removed"):
            assert hit(server.url) == 0
        assert round_trip(server.url) == 96


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("?max_connections=1", {}),
        ("", {"max_connections": 1}),
        ("", {"single_connection_client": True}),
    ],
    ids=str,
)
def test_threads_share_one_connection(query, options, url, admin, monkeypatch):
    monkeypatch.setattr(exchange, "_BATCH_CHUNKS", 2)
    clients = len(admin.client_list())
    store = kvx.PrefixStore(url + query, **options)
    assert len(admin.client_list()) <= clients
    admin.config_resetstat()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: round_trip(store, [name] * 100), range(8))) == [96] * 8
    assert admin.info("stats")["total_connections_received"] == 1


def test_a_url_that_asks_for_text_still_gets_bytes(url):
    assert round_trip(f"{url}?decode_responses=True") == 96


def test_a_closed_connection_is_opened_again(url, admin):
    store = kvx.PrefixStore(url, max_connections=1)
    publish(store)
    admin.client_kill_filter(_type="normal", skipme=True)
    assert hit(store) == 96


def test_a_child_works_while_a_thread_holds_the_only_connection(url, monkeypatch):
    store = kvx.PrefixStore(url, max_connections=1, timeout=30)
    publish(store)
    read, holding, forked = valkey.Connection.read_response, threading.Event(), threading.Event()

    def read_after_fork(connection, **options):
        if not holding.is_set():
            holding.set()
            forked.wait()
        return read(connection, **options)

    monkeypatch.setattr(valkey.Connection, "read_response", read_after_fork)
    with ThreadPoolExecutor(1) as pool:
        parents_hit = pool.submit(hit, store)
        holding.wait()
        try:
            run_in_fork(lambda: round_trip(store, [1] * 100) == 96)
        finally:
            forked.set()
    assert parents_hit.result() == hit(store, [1] * 100) == 96
