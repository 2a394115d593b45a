"""seq.save, cache.load and kvx.inspect."""

import json
import os
import random
import shutil
import subprocess
import sys
import time

import kvx
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from golden import make as golden
from golden import make_kv4 as golden_kv4
from golden import make_shifted as golden_shifted
from support import model
from support.caches import filled, step
from support.model import ROW_FORMATS, contents, normal
from support.paths import ROOT
from support.programs import run_python

pytestmark = pytest.mark.conformance
GOLDEN = ROOT / "tests" / "golden" / "1"


def xxh64(data):
    import xxhash

    return xxhash.xxh64_hexdigest(data)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "snapshot.safetensors"


def scattered(tokens, **options):
    cache, seq = filled(0, layers=2, **options)
    other = cache.sequence()
    for start in range(0, tokens, 7):
        step(cache, seq, min(7, tokens - start), seed=start)
        step(cache, other, 5, seed=1)
    return cache, seq


@pytest.mark.parametrize("format", ROW_FORMATS)
@pytest.mark.parametrize("tokens", [0, 1, 45])
def test_a_snapshot_is_the_same_at_any_block_size_and_loads_at_any(format, tokens, path):
    files = set()
    for block_size, device in (1, {}), (5, {}), (16, {}), (16, {"device": "cpu"}):
        _, seq = scattered(tokens, format=format, block_size=block_size, **device)
        seq.save(path)
        files.add(path.read_bytes())
    cache = kvx.Cache(2, 2, 32, format=format, block_size=4)
    loaded = cache.load(path)
    assert len(files) == 1 and len(loaded) == tokens and contents(loaded, 2) == contents(seq, 2)
    step(cache, loaded, 9, seed=99)
    model.check_attend(cache, loaded, 1, normal(0, 3, 4, 32))


@pytest.mark.parametrize("format", ROW_FORMATS)
def test_safetensors_opens_it(format, path):
    _, seq = scattered(21, format=format, value_dim=96, model_id='a "b"\n')
    seq.save(path, np.arange(21))
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    assert (metadata["kvx_snapshot"], metadata["model_id"]) == ("1", 'a "b"\n')
    assert (metadata["value_format"], metadata["value_dim"]) == (format, "96")
    as_bytes = {name: x.view(torch.uint8).numpy().tobytes() for name, x in tensors.items()}
    assert metadata["checksums"] == "".join(map(xxh64, as_bytes.values()))
    assert tensors.pop("tokens").tolist() == list(range(21))
    for layer in range(2):
        for name, codes in seq.read_codes(layer)._asdict().items():
            if codes is not None:
                assert tensors.pop(f"layers.{layer}.{name}").shape == codes.shape
                assert as_bytes[f"layers.{layer}.{name}"] == np.asarray(codes).tobytes()
    assert len(tensors) == (2 * 4 if format == "int4" else 0)  # the exact copies
    assert kvx.inspect(path) == kvx.Snapshot(
        21, 'a "b"\n', list(range(21)), path.stat().st_size, kvx.inspect(path).metadata
    )


@pytest.mark.parametrize("block_size", [1, 4, 16, 128])
def test_a_window_goes_on_and_rolls_back_after_a_load(block_size, path):
    options = {"window": [10, None], "sink_tokens": 3, "max_rollback": 5}
    cache, seq = scattered(100, **options)
    seq.save(path)
    first = path.read_bytes()
    other = kvx.Cache(2, 2, 32, block_size=block_size, **options)
    loaded = other.load(path)
    loaded.save(path)
    assert path.read_bytes() == first and len(first) < 100 * 2 * 256 * 0.7
    for call in lambda: loaded.read(0, 3, 4), lambda: loaded.keep([0, 84]):
        with pytest.raises(IndexError, match="Use tokens from 85 on, or those before 3"):
            call()
    with pytest.raises(ValueError, match="window has freed"):
        loaded.attend(0, normal(0, 8, 2, 32))
    with pytest.raises(ValueError, match="window of layer 0 has freed"):
        loaded.view(0)
    with pytest.raises(ValueError, match="can go back to 95"):
        loaded.truncate(94)
    q = normal(0, 2, 4, 32)
    for own, sequence in (cache, seq), (other, loaded):
        sequence.truncate(95)
        step(own, sequence, 2, seed=5)
    for layer in range(2):
        np.testing.assert_allclose(loaded.attend(layer, q), seq.attend(layer, q), atol=2e-6)
    loaded.truncate(0)
    step(other, loaded, 20, seed=1)
    assert loaded.read(0)[0].shape == (20, 2, 32)


def test_eviction_is_remembered(path):
    cache, seq = filled(30)
    seq.keep([0, 1, 7, 20, 21])
    seq.save(path)
    loaded = cache.load(path)
    with pytest.raises(ValueError, match="keep or write has changed"):
        loaded.publish([1])
    assert loaded.position == 30
    loaded.truncate(3)
    assert loaded.position == 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_id": "b"}, "model_id is 'a' but the cache's is 'b'"),
        ({"model_id": None}, "model_id is 'a' but the cache's is ''"),
        ({"layers": 3}, "layers is '2' but the cache's is '3'"),
        ({"kv_heads": [2, 1]}, "kv_heads is '2' but the cache's is '2,1'"),
        ({"head_dim": 64}, "head_dim"),
        ({"value_dim": 64}, "value_dim"),
        ({"key_format": "q8_0"}, "key_format is 'int8' but the cache's is 'q8_0'"),
        ({"value_format": "fp8"}, "value_format"),
        ({"value_scale": 0.1}, "value_scale is 'none'"),
        ({"rotate": False}, "key_rotate"),
        ({"window": 8}, "window is '64'"),
        ({"sink_tokens": 2}, "sink_tokens"),
    ],
)
def test_a_cache_that_differs_is_told_how(change, message, path):
    options = {"layers": 2, "format": "int8", "model_id": "a", "window": 64}
    filled(5, **options)[1].save(path)
    cache = kvx.Cache(**{"kv_heads": 2, "head_dim": 32, **options, **change})
    with pytest.raises(kvx.SnapshotError, match=f"cannot load.*its {message}"):
        cache.load(path)
    assert (cache.stats().used_bytes, cache.stats().sequences) == (0, 0)


def test_every_flipped_byte_and_every_cut_is_noticed(path):
    cache, seq = filled(3, heads=1, dim=8, format="int8")
    seq.save(path, [1, 2, 3])
    whole, used = path.read_bytes(), cache.stats().used_bytes
    flipped = [whole[:i] + bytes([x ^ 1 << i % 8]) + whole[i + 1 :] for i, x in enumerate(whole)]
    for damaged in *flipped, *(whole[:i] for i in range(len(whole))), whole + b"\0":
        path.write_bytes(damaged)
        for call in cache.load, kvx.inspect:
            with pytest.raises(kvx.SnapshotError):
                call(path)
    assert cache.stats().used_bytes == used


def resealed(whole, change):
    """With a changed header whose checksum is right."""
    length = int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8 : 8 + length])
    change(header, header["__metadata__"])
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text[:36] + xxh64(text[52:]).encode() + text[52:]
    return len(text).to_bytes(8, "little") + text + whole[8 + length :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, meta: meta.update(kvx_snapshot="3"), "version '3'.*Upgrade kvx"),
        (lambda _, meta: meta.update(length=str(2**31 - 1)), "does not fit its length"),
        (lambda _, meta: meta.update(length="-1"), "length is '-1'"),
        (lambda _, meta: meta.update(reach="2"), "reach is '2'"),
        (lambda _, meta: meta.pop("window"), "lacks window"),
        (lambda _, meta: meta.update(checksums=""), "lacks a checksum"),
        (lambda all, _: all["layers.0.keys"].update(shape=[2**40] * 3), "do not agree"),
        (lambda all, _: all["layers.0.keys"].update(shape=[[[1]]]), "not that of a safetensors"),
        (lambda all, _: all["layers.0.keys"].update(dtype="BF16"), "does not fit"),
    ],
)
def test_a_header_that_lies(change, message, path):
    cache, seq = filled(3)
    seq.save(path)
    whole = path.read_bytes()
    path.write_bytes(resealed(whole, lambda *_: None))
    assert len(cache.load(path)) == 3
    path.write_bytes(resealed(whole, change))
    with pytest.raises(kvx.SnapshotError, match=message):
        cache.load(path)


def test_other_files(tmp_path):
    cache, seq = filled(3)
    safetensors.numpy.save_file({"weight": np.ones(3, "f")}, tmp_path / "model")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "text").write_text("hello, world")
    (tmp_path / "huge").write_bytes((2**60).to_bytes(8, "little") + b"{}")
    for name, message in {
        "model": "has no kvx_snapshot version",
        "pipe": "not a plain file",
        "": "not a plain file",
        "text": "does not start as a safetensors",
        "huge": "header claims 1152921504606846976 bytes",
        "absent\udcff": r"absent\\xff': No such file",
    }.items():
        with pytest.raises(kvx.SnapshotError, match=message):
            cache.load(tmp_path / name)
    for name, message in {"": "Is a directory", "pipe": "not supported", "a/b": "No such"}.items():
        with pytest.raises(kvx.SnapshotError, match=f"cannot save.*{message}"):
            seq.save(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["huge", "model", "pipe", "text"]


def test_refused_saves_and_loads_change_nothing(path):
    cache, seq = filled(40, layers=2, memory_limit=40_000)
    seq.save(path)
    before = path.read_bytes(), cache.stats().used_bytes
    with pytest.raises(kvx.CacheFullError, match="load: the cache holds"):
        cache.load(path)
    with pytest.raises(ValueError, match="tokens has 2 ids but the sequence holds 40"):
        seq.save(path, [1, 2])
    with pytest.raises(TypeError, match="integer ids"):
        seq.save(path, "text")
    seq.append(0, *normal(0, 2, 1, 2, 32))
    with pytest.raises(ValueError, match="mid-step"):
        seq.save(path)
    assert (path.read_bytes(), cache.stats().used_bytes) == before


def test_saving_keeps_a_link_and_the_permissions(tmp_path, monkeypatch):
    cache, seq = filled(3)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real").touch(0o600)
    os.symlink("real", "link")
    seq.save("link")
    assert os.path.islink("link") and os.stat("real").st_mode & 0o777 == 0o600
    assert len(cache.load(b"real")) == 3


@pytest.mark.cpu_only("the child makes its own cache")
def test_a_file_size_limit_leaves_the_earlier_file(path):
    filled(3)[1].save(path)
    before = path.read_bytes()
    source = f"""
        import kvx, numpy as np, resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        seq, x = kvx.Cache(1, 2, 32).sequence(), np.ones((999, 2, 32), "f")
        seq.append(0, x, x)
        try:
            seq.save({str(path)!r})
        except kvx.SnapshotError as error:
            print(error)
    """
    assert "File too large" in run_python(source)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


@pytest.mark.cpu_only("the child makes its own cache")
def test_kill_during_save_leaves_a_whole_file(path):
    source = f"""if True:
        import kvx, numpy as np
        seq, x = kvx.Cache(1, 8, 128).sequence(), np.ones((2000, 8, 128), "f2")
        seq.append(0, x, x)
        while True:
            seq.save({str(path)!r})
            print(flush=True)
    """
    delays = random.Random(0)
    for _ in range(8):
        with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline()
            time.sleep(delays.uniform(0, 0.03))
            child.kill()
        assert kvx.inspect(path).length == 2000


def test_the_golden_snapshots_load_and_are_what_is_written(path):
    cache = golden.make_cache(block_size=8)
    seq = golden.make_sequence(cache)
    for name, tokens in ("plain", golden.TOKENS), ("evicted", None):
        old = GOLDEN / f"{name}.safetensors"
        loaded, q = cache.load(old), normal(0, 1, 2, 32)
        assert (len(loaded), loaded.position, kvx.inspect(old).tokens) == (len(seq), 19, tokens)
        for layer, dim in enumerate(golden.OPTIONS["head_dim"]):
            np.testing.assert_array_equal(*(x.attend(layer, q[..., :dim]) for x in (loaded, seq)))
        np.testing.assert_array_equal(loaded.read_importance(0), seq.read_importance(0))
        seq.save(path, tokens)
        assert path.read_bytes() == old.read_bytes()
        if tokens:
            seq.keep([0, 1, 2, 5, 6, 18])


def test_the_golden_shifted_snapshot_goes_on():
    file, cache = GOLDEN.with_name("shift-1") / "snapshot.safetensors", golden_shifted.make_cache()
    loaded, seq = cache.load(file), golden_shifted.make_sequence(cache)
    assert loaded.position == 1010
    assert golden_shifted.METADATA.items() <= kvx.inspect(file).metadata.items()
    q = np.ones((1, 1, 8), "f")
    for layer in range(2):
        np.testing.assert_array_equal(loaded.attend(layer, q), seq.attend(layer, q))


def test_the_golden_chunks_match(tmp_path):
    cache = golden.make_cache(prefix_store=shutil.copytree(GOLDEN, tmp_path / "store"))
    matched, seq = cache.match(golden.TOKENS, salt="salt"), golden.make_sequence(cache)
    assert len(matched) == 16
    for layer in range(5):
        np.testing.assert_array_equal(matched.read(layer), seq.read(layer, 0, 16))
    np.testing.assert_array_equal(*(x.read(4, 0, 4, exact=True) for x in (matched, seq)))


def test_the_golden_files_of_kv4_hold_what_they_held(tmp_path, path):
    folder = shutil.copytree(GOLDEN.with_name("kv4-1"), tmp_path / "store")
    cache = golden_kv4.make_cache(prefix_store=folder)
    loaded, matched = cache.load(folder / "snapshot.safetensors"), cache.match(golden_kv4.TOKENS)
    assert (len(loaded), len(matched)) == (70, 64)
    for layer, values in enumerate(np.load(folder / "values.npy")):
        np.testing.assert_array_equal(loaded.read(layer), values)
        np.testing.assert_array_equal(matched.read(layer), values[:, :64])
        model.assert_close(model.stored(cache, loaded, layer), values, 1e-5)
    loaded.save(path, golden_kv4.TOKENS)
    assert path.read_bytes() == (folder / "snapshot.safetensors").read_bytes()


@pytest.mark.parametrize("through", ["folder", "fsspec"])
def test_the_golden_store_of_version_2_holds_what_it_held(tmp_path, through):
    golden_store, folder = GOLDEN.with_name("store-2"), tmp_path / "store"
    for source in golden_store, GOLDEN:
        shutil.copytree(source, folder, dirs_exist_ok=True)
    store = folder
    if through == "fsspec":
        store = f"local://{folder}"
        for chunk in list(folder.glob("kvx-chunks-*/*/*")):
            chunk.rename(chunk.parent.parent / chunk.name)

    for block_size, file in (32, "kv4-1/values.npy"), (16, "store-2/values-16.npy"):
        cache = golden_kv4.make_cache(prefix_store=store, block_size=block_size)
        matched, values = cache.match(golden_kv4.TOKENS), np.load(GOLDEN.parent / file)
        np.testing.assert_array_equal([matched.read(x) for x in range(2)], values[:, :, :64])
    loaded = cache.load(golden_store / "cohorts-16.safetensors")
    np.testing.assert_array_equal([loaded.read(layer) for layer in range(2)], values)
    # The mark hides the chunks of version 1, which hit without it.
    assert len(golden.make_cache(prefix_store=store).match(golden.TOKENS, salt="salt")) == 0
    (mark,) = folder.glob("**/*-deleted")
    mark.unlink()
    assert len(golden.make_cache(prefix_store=store).match(golden.TOKENS, salt="salt")) == 16


def test_a_snapshot_takes_the_callers_metadata(path):
    cache, seq = filled(5)
    metadata = {"user": "Zoë", 'a"\\\n': "\0\r\n{}", "": "", "format": "x" * 100_000}
    seq.save(path, metadata=metadata)
    assert metadata.items() <= kvx.inspect(path).metadata.items() and len(cache.load(path)) == 5
    own_keys = [*kvx.inspect(path).metadata.keys() - metadata, "shift", "checksums", "kvx_later"]
    for bad, error, message in [
        *(({key: "1"}, ValueError, "is kvx's own") for key in own_keys),
        ({"turn": 1}, TypeError, "must be text"),
        ([("a", "b")], TypeError, "must be a dict"),
        ({"a": "\ud800"}, ValueError, "not valid Unicode"),
        ({"a": "x" * (16 << 20)}, kvx.SnapshotError, "Use less metadata"),
    ]:
        with pytest.raises(error, match=message):
            seq.save(path, metadata=bad)
    assert kvx.inspect(path).metadata["user"] == "Zoë"
