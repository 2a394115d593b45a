"""fsspec stores that are slow, refuse or lose their connection."""

import asyncio
import base64
import pickle
import threading
import time
import traceback
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fsspec
import kvx
import pytest
from fsspec.asyn import AsyncFileSystem
from kvx._stores import timeouts
from support.caches import compute
from support.stores import (
    TOKENS,
    assert_is_unusable,
    hit,
    make,
    one_warning,
    publish,
    round_trip,
    run_in_fork,
)

pytestmark = pytest.mark.filterwarnings("error:kvx goes on")


@pytest.fixture
def remote():
    """Returns a server that is not async. `before(connection, call, data)` may delay or refuse."""
    protocol = f"remote{uuid.uuid4().hex}"
    server = SimpleNamespace(url=f"{protocol}://x", files={}, before=lambda *_: None)
    server.connections = []

    class Remote(fsspec.AbstractFileSystem):
        def __init__(self, **options):
            super().__init__(**options)
            server.before(self, "connect", None)
            server.connections.append(self)

        def cat_file(self, path, start=None, end=None):
            server.before(self, "read", path)
            if path not in server.files:
                raise FileNotFoundError(path)
            return server.files[path][start:end]

        def pipe_file(self, path, value):
            server.before(self, "write", value)
            server.files[path] = value

        def rm_file(self, path):
            server.before(self, "delete", path)
            del server.files[path]

    fsspec.register_implementation(protocol, Remote)
    return server


def refuse(server, refused_call, make_error):
    def before(connection, call, data):
        if call == refused_call:
            raise make_error(data)

    server.before = before


def async_url(delay):
    """Returns the URL of an async file system that serves one file at a time."""
    files = {}

    class OneAtATime(AsyncFileSystem):
        protocol = f"async{uuid.uuid4().hex}"

        def __init__(self, **options):
            super().__init__(batch_size=1, **options)

        async def _cat_file(self, path, start=None, end=None):
            await asyncio.sleep(delay)
            if path not in files:
                raise FileNotFoundError(path)
            return files[path][start:end]

        async def _pipe_file(self, path, value):
            files[path] = value

    fsspec.register_implementation(OneAtATime.protocol, OneAtATime)
    return f"{OneAtATime.protocol}://x"


def test_a_slow_file_system_may_take_longer_than_the_timeout_in_all(remote):
    remote.before = lambda *_: time.sleep(0.06)
    assert round_trip(kvx.PrefixStore(remote.url, timeout=1), [0] * 290) == 288
    assert len(remote.connections) == 1


def test_so_may_an_async_one_with_one_connection():
    publish(kvx.PrefixStore(async_url(0.004), timeout=1), [0] * 4096)


def test_a_miss_costs_one_read_in_each_format(remote):
    reads = []
    remote.before = lambda connection, call, path: call == "read" and reads.append(path)
    assert hit(remote.url) == 0 and len(reads) == 2


def test_threads_never_share_a_connection(remote):
    busy = set()

    def before(connection, *_):
        assert id(connection) not in busy
        busy.add(id(connection))
        time.sleep(0.002)
        busy.remove(id(connection))

    store, remote.before = kvx.PrefixStore(remote.url), before
    publish(store)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: round_trip(store, [name] * 100), range(8))) == [96] * 8


def test_a_broken_connection_is_replaced(remote):
    def before(connection, *_):
        if connection is broken:
            raise EOFError("the server hung up")

    store = kvx.PrefixStore(remote.url)
    publish(store)
    for _ in range(2):
        broken, remote.before = remote.connections[-1], before
        with one_warning("hung up"):
            assert (hit(store), hit(store)) == (0, 96)


def test_a_child_has_connections_of_its_own(remote):
    for url in async_url(0), remote.url:
        store = kvx.PrefixStore(url)
        publish(store)
        run_in_fork(lambda store=store: hit(store) == round_trip(store, [1] * 100) == 96)
        assert hit(store) == 96
    run_in_fork(lambda: hit(store) == 96 and len(remote.connections) == 2)


def test_a_child_works_though_a_thread_was_connecting(remote):
    connecting, connected = threading.Event(), threading.Event()

    def before(*_):
        if not connecting.is_set():
            connecting.set()
            connected.wait()

    store, remote.before = kvx.PrefixStore(remote.url, timeout=30), before
    with ThreadPoolExecutor(1) as pool:
        parents_hit = pool.submit(round_trip, store)
        connecting.wait()
        try:
            run_in_fork(lambda: round_trip(store) == 96)
        finally:
            connected.set()
    assert parents_hit.result() == 96


def test_a_store_that_was_used_can_be_pickled(tmp_path):
    for location in tmp_path, f"memory://{tmp_path}":
        store = kvx.PrefixStore(location)
        publish(store)
        assert hit(pickle.loads(pickle.dumps(store))) == 96


@pytest.mark.parametrize("call", ["connect", "read", "write"])
@pytest.mark.parametrize("error", [OSError, KeyError, DeprecationWarning, asyncio.CancelledError])
def test_any_error_is_a_miss(call, error, remote):
    refuse(remote, call, lambda _: error("out of order"))
    assert_is_unusable(kvx.PrefixStore(remote.url), "out of order")


QUOTES = {
    "repr": repr,
    "text": lambda chunk: chunk.decode(errors="replace"),
    "end as repr": lambda chunk: repr(chunk[100:]),
    "end as text": lambda chunk: chunk[100:].decode("latin-1"),
    "hex": bytes.hex,
    "base64": lambda chunk: base64.b64encode(chunk).decode(),
}


@pytest.mark.parametrize("quote", QUOTES)
def test_a_warning_ends_before_a_quoted_chunk(quote, remote):
    refuse(remote, "write", lambda chunk: OSError(f"cannot\nstore {QUOTES[quote](chunk)}"))
    assert_is_unusable(kvx.PrefixStore(remote.url), ": OSError: cannot store [...].")


def test_a_long_reason_is_cut_and_leaves_no_part_of_a_password(remote):
    refuse(remote, "read", lambda _: OSError("no " * 62 + "hunter2-hunter2" + " no" * 9999))
    assert_is_unusable(kvx.PrefixStore(remote.url, password="hunter2-hunter2"), "no *** n[...]")


def test_a_warning_that_is_made_an_error_holds_no_more_and_pins_nothing(remote):
    refuse(remote, "write", lambda chunk: OSError(f"hunter2 {chunk}"))
    cache = make(kvx.PrefixStore(remote.url, password="hunter2"))
    with warnings.catch_warnings(), compute(cache, TOKENS) as seq:
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning) as raised:
            seq.publish(TOKENS)
        seq.publish(TOKENS)
    shown = "".join(traceback.format_exception(raised.value))
    assert "hunter2" not in shown and "kvxchnk" not in shown and raised.value.__context__ is None
    assert cache.stats().sequences == 0 and len(cache.match(TOKENS)) == 96


def test_hits_between_refused_writes_bring_no_new_warning(remote):
    store = kvx.PrefixStore(remote.url)
    publish(store)
    refuse(remote, "write", lambda _: OSError("read only"))
    with one_warning("read only"):
        for name in range(3):
            assert (round_trip(store, [name] * 40), round_trip(store)) == (0, 96)


def test_without_the_right_to_list_there_is_one_warning(remote):
    def before(connection, call, path):
        if call == "read" and path not in remote.files:
            raise PermissionError("Access Denied")  # as S3 says of an absent object

    store = kvx.PrefixStore(remote.url)
    publish(store)
    remote.before = before
    with one_warning("Access Denied"):
        for name in range(3):
            assert (hit(store, [name] * 40), hit(store)) == (0, 96)


def test_without_the_right_to_delete_a_damaged_chunk_is_overwritten(remote):
    store = kvx.PrefixStore(remote.url)
    publish(store)
    remote.files[list(remote.files)[2]] = b"damaged"
    refuse(remote, "delete", lambda _: PermissionError("Access Denied"))
    with one_warning("cannot be removed: PermissionError"):
        assert (hit(store), hit(store, TOKENS[:20]), hit(store)) == (32, 16, 32)
    assert round_trip(store) == 96


def test_requests_that_hang_do_not_pile_up(remote, monkeypatch):
    mended, threads = threading.Event(), set(threading.enumerate())
    remote.before = lambda *_: mended.wait()
    monkeypatch.setattr(timeouts, "_REST_TIMEOUTS", 0)
    monkeypatch.setattr(timeouts, "_MAX_HUNG_REQUESTS", 3)
    store = kvx.PrefixStore(remote.url, timeout=0.05)
    with one_warning("no answer"):
        assert [hit(store) for _ in range(6)] == [0] * 6
    hung = set(threading.enumerate()) - threads
    mended.set()
    assert len(hung) == 3
    for thread in hung:
        thread.join()
    monkeypatch.setattr(store._guard.get(), "_timeout", 30)
    assert round_trip(store) == 96


def test_a_process_without_threads_to_spare_misses(tmp_path, monkeypatch):
    def start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)
    assert_is_unusable(kvx.PrefixStore(tmp_path), "new thread")
