"""Several Valkey shards, and servers that are full."""

import warnings

import kvx
import numpy as np
import pytest
import valkey
from support import servers
from support.programs import need_program
from support.stores import hit, publish, publish_in_another_process, round_trip, run_in_fork

pytestmark = [pytest.mark.ci, pytest.mark.filterwarnings("error:kvx goes on")]
FULL = "--maxmemory", "12mb", "--maxmemory-policy", "allkeys-lru"
LONG = list(range(801))


@pytest.fixture
def program():
    return need_program("valkey-server", "valkey-server")


def key_count(server, pattern="kvx:2:*-*"):
    with valkey.from_url(server.url) as admin:
        return len(admin.keys(pattern))


def test_three_shards_give_hits_and_a_dead_one_is_no_error(program, tmp_path):
    with servers.valkey_cluster(program, tmp_path) as shards:
        publish_in_another_process(shards[0].url, {"timeout": 60}, "list(range(801))")
        counts = list(map(key_count, shards))
        assert sum(counts) == 50 and min(counts) > 0
        stores = [kvx.PrefixStore(shard.url, timeout=30) for shard in shards]
        assert [hit(store, LONG) for store in stores] == [800] * 3
        run_in_fork(lambda: round_trip(stores[0]) == 96)

        shards[1].kill()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for store in *stores, *(shard.url for shard in shards):
                assert hit(store, LONG) < 800
                publish(store, [5] * 400)
        said = [str(x.message) for x in caught if x.category is RuntimeWarning]
        assert said and all("goes on" in x and servers.PASSWORD not in x for x in said)
        with pytest.raises(OSError, match="cannot use the prefix store"):
            stores[0].delete(salt="alice")


def flood(url, prompts, tokens):
    """Publishes more than fits. Returns the chunks of each prompt that match, the oldest first."""
    store, rows = kvx.PrefixStore(url, timeout=60), np.ones((2, tokens, 1, 128), np.float16)

    def make():
        return kvx.Cache(1, 1, 128, model_id="m", prefix_store=store)

    texts = [np.arange(tokens + 1) + 10**6 * name for name in range(prompts)]
    for text in texts:
        seq = make().sequence()
        seq.append(0, *rows)
        seq.publish(text[:-1])
    return [len(make().match(text)) // 16 for text in texts]


def test_a_full_server_loses_prefixes_from_their_ends(program, tmp_path):
    with servers.valkey(program, tmp_path, *FULL) as server:
        found = flood(server.url, prompts=30, tokens=960)
        assert found[0] == 0 and found[-8:] == [60] * 8 and found == sorted(found)
        assert sum(found) >= 0.9 * key_count(server)


def test_so_does_a_full_cluster(program, tmp_path):
    with servers.valkey_cluster(program, tmp_path, *FULL) as shards:
        found = flood(shards[0].url, prompts=70, tokens=960)
        assert found[0] == 0 and found[-20:] == [60] * 20
        assert sum(found) >= 0.9 * sum(map(key_count, shards))


@pytest.mark.parametrize("database", [0, 1])
def test_another_programs_old_keys_do_not_keep_chunks_out(database, program, tmp_path):
    with servers.valkey(program, tmp_path, *FULL) as server, valkey.from_url(server.url) as admin:
        admin.set("model", bytes(np.random.default_rng(0).bytes(10_000)))
        dump = admin.dump("model")
        for name in range(1200):
            admin.restore(f"other:{name}", 0, dump, idletime=1000)
        assert flood(f"{server.url[:-1]}{database}", prompts=4, tokens=960) == [60] * 4


def test_delete_takes_the_names_of_evicted_chunks_too(program, tmp_path):
    with servers.valkey(program, tmp_path, *FULL) as server, valkey.from_url(server.url) as admin:
        publish(server.url, salt="alice")
        admin.delete(*admin.keys("kvx:2:*-*")[:3])
        publish(server.url, salt="bob")
        kvx.PrefixStore(server.url).delete(salt="alice")
        assert set(admin.zrange("kvx:2:order", 0, -1)) == set(admin.keys("kvx:2:*-*"))
        assert hit(server.url, salt="bob") == 96


def test_every_shard_gets_all_of_the_clients_options(program, tmp_path):
    with servers.valkey_cluster(program, tmp_path) as shards:
        store = kvx.PrefixStore(shards[0].url, socket_read_size=12345)
        assert round_trip(store) == 96
        for shard in store._backend._client.all_servers():
            assert shard.connection_pool.make_connection()._socket_read_size == 12345
