"""What the tests of prefix stores share."""

import contextlib
import os
import signal
import traceback
import warnings

import kvx
from kvx._stores.envelope import Envelope

from support.caches import compute
from support.model import contents
from support.paths import ROOT
from support.programs import run_python

TOKENS = list(range(1000, 1100))
HEADER_BYTES = 48  # with the model id "m"
CHUNK_BYTES = HEADER_BYTES + 48 + 16 * 2 * 256


def make(store, **options):
    return kvx.Cache(2, 2, 32, **{"model_id": "m", "prefix_store": store, **options})


def publish(store, tokens=TOKENS, salt=None, **options):
    seq = compute(make(store, **options), tokens)
    seq.publish(tokens, salt=salt)
    return seq


def publish_in_another_process(url, options, tokens="list(range(1000, 1100))"):
    run_python(f"""
        import sys, warnings, kvx
        sys.path.append({str(ROOT / "tests")!r})
        from support.caches import compute
        warnings.filterwarnings("error", "kvx")
        store, tokens = kvx.PrefixStore({str(url)!r}, **{options!r}), {tokens}
        compute(kvx.Cache(2, 2, 32, model_id="m", prefix_store=store), tokens).publish(tokens)
    """)


def chunk_files(folder):
    """Returns a folder's chunks, the most recent first."""
    return sorted(folder.glob("*/*/*"), key=lambda path: -path.stat().st_mtime_ns)


def assert_is_prefix(matched, tokens):
    assert contents(matched, 2) == contents(compute(make(None), tokens[: len(matched)]), 2)


def as_format_1(name, data):
    """Returns the name and the bytes that kvx 0.1.0 gave a chunk."""
    return name[:64], data[data.index(b"kvxchnk1") :]


def turn_into_format_1(folder, model_id):
    """Makes one model's chunks in a folder what kvx 0.1.0 wrote."""
    for path in folder.glob("kvx-chunks-2/*/*"):
        if (header := Envelope.read(path.read_bytes())) and header.model_id == model_id:
            name, data = as_format_1(path.name, path.read_bytes())
            (parent := folder / "kvx-chunks-1" / name[:2]).mkdir(parents=True, exist_ok=True)
            (parent / name).write_bytes(data)
            path.unlink()


def hit(store, tokens=TOKENS, salt=None, **options):
    """Returns how many tokens a new cache gets from the store, having checked their values."""
    matched = make(store, **options).match(tokens, salt=salt)
    assert_is_prefix(matched, tokens)
    return len(matched)


def round_trip(store, tokens=TOKENS):
    publish(store, tokens)
    return hit(store, tokens)


@contextlib.contextmanager
def one_warning(reason):
    """Expects exactly one warning, which gives this reason in one short line."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (said,) = [str(x.message) for x in caught if x.category is RuntimeWarning]
    assert said.startswith("kvx goes on without the prefix store") and reason in said, said
    assert len(said) < 500 and said.isprintable() and "kvxchnk" not in said, said


def assert_is_unusable(store, reason):
    """Several requests all miss, with one warning among them."""
    with one_warning(reason):
        for name in range(2):
            assert hit(store, [name] * 40) == 0
            assert round_trip(store, [name] * 40) == 0


def run_in_fork(check):
    """Calls `check` in a forked child, where it must return true."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python and jax warn of forking beside threads
        child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(60)
            status = 0 if check() else 1
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
