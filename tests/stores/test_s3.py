"""A real S3 server. The tests share it, as it is slow to start."""

import os
import socket

import fsspec
import kvx
import pytest
from kvx._stores import exchange
from support import servers
from support.programs import need_program
from support.stores import (
    TOKENS,
    assert_is_unusable,
    hit,
    make,
    one_warning,
    publish,
    publish_in_another_process,
    round_trip,
    run_in_fork,
)

pytestmark = [pytest.mark.ci, pytest.mark.filterwarnings("error:kvx goes on")]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with servers.s3(need_program("weed", "seaweedfs"), tmp_path_factory.mktemp("s3")) as server:
        yield server


def s3_store(server, url, **changes):
    return kvx.PrefixStore(url, timeout=60, **{**server.options, **changes})


def test_s3_after_a_fork_and_with_one_connection(s3):
    store = s3_store(s3, "s3://bucket/fork", config_kwargs={"max_pool_connections": 1})
    publish(store)
    run_in_fork(lambda: hit(store) == round_trip(store, [1] * 100) == 96)
    assert hit(store, [1] * 100) == 96


def test_s3_without_a_bucket_rights_or_credentials(s3, tmp_path, monkeypatch):
    with one_warning("bucket does not exist"):
        assert hit(s3_store(s3, "s3://absent")) == 0

    publish(s3_store(s3, "s3://bucket/rights"))
    reader = s3_store(s3, "s3://bucket/rights", key="reader")
    assert_is_unusable(reader, "Access Denied")
    assert hit(reader) == 96

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_is_unusable(s3_store(s3, "s3://bucket", key=None, secret=None), "locate credentials")


def test_an_empty_object_in_s3_is_replaced(s3):
    store, system = s3_store(s3, "s3://bucket/empty"), fsspec.filesystem("s3", **s3.options)
    publish(store, TOKENS[:17])
    (path,) = system.find("bucket/empty")
    system.pipe_file(path, b"")
    with one_warning("damaged"):
        assert hit(store) == 0
    assert round_trip(store) == 96


def test_two_processes_share_until_the_server_hangs_in_mid_match(s3, monkeypatch):
    publish_in_another_process(s3.url, {**s3.options, "timeout": 60})
    patient = s3_store(s3, s3.url)
    assert hit(patient) == 96 and len(make(patient, model_id="n").match(TOKENS)) == 0

    store = kvx.PrefixStore(s3.url, timeout=3, **s3.options)
    get, reads = store._backend.get, []

    def get_or_hang(keys, max_bytes):
        reads.append(max_bytes > 1)
        if sum(reads) == 3:
            s3.freeze()
        return get(keys, max_bytes)

    monkeypatch.setattr(exchange, "_BATCH_CHUNKS", 2)
    monkeypatch.setattr(store._backend, "get", get_or_hang)
    try:
        with one_warning("no answer within 3 s"):
            assert hit(store) == 64
    finally:
        s3.thaw()


def test_a_wrong_secret_is_a_miss_and_is_not_shown(s3):
    with pytest.warns(RuntimeWarning, match="PermissionError") as caught:
        assert hit(s3_store(s3, s3.url, secret="wr0ng-pa55")) == 0
    assert "wr0ng" not in str(caught[0].message)


def test_a_server_that_is_down(s3):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = {**s3.options, "endpoint_url": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert_is_unusable(kvx.PrefixStore(s3.url, timeout=0.5, **options), s3.url)
