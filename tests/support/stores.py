"""What the tests of prefix stores share."""

import contextlib
import os
import signal
import traceback
import warnings

import kvx

from support.caches import compute
from support.model import contents
from support.paths import ROOT
from support.programs import run_python

TOKENS = list(range(1000, 1100))
CHUNK_BYTES = 48 + 16 * 2 * 256


def make(store, **options):
    return kvx.Cache(2, 2, 32, **{"model_id": "m", "prefix_store": store, **options})


def publish(store, tokens=TOKENS, **options):
    seq = compute(make(store, **options), tokens)
    seq.publish(tokens)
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


def hit(store, tokens=TOKENS):
    """Returns how many tokens a new cache gets from the store, having checked their values."""
    matched = make(store).match(tokens)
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
