"""Histories that press on a cache's memory_limit. Each is meant for a process of its own."""

import contextlib
import tempfile
import warnings

import kvx
import numpy as np

MIB = 2**20
HISTORIES = {}
# A cache is full when it refuses blocks, or warns that its bookkeeping passes the limit.
FULL = kvx.CacheFullError, RuntimeWarning


def anonymous_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) * 1024


class Watched:
    """A cache, and the most that the process has grown after any call that `call` made."""

    def __init__(self, limit, layers, heads, dim, **options):
        self.limit, self.heads, self.dim = limit, heads, dim
        self.start, self.peak = anonymous_bytes(), 0
        self.cache = kvx.Cache(layers, heads, dim, memory_limit=limit, **options)

    def look(self):
        self.peak = max(self.peak, anonymous_bytes() - self.start)

    def call(self, function, *arguments, **options):
        try:
            return function(*arguments, **options)
        finally:
            self.look()

    def rows(self, *shape, heads=None):
        """Returns tokens that take no memory of their own."""
        row = np.linspace(-1, 1, self.dim, dtype="f")
        return np.broadcast_to(row, (*shape, heads or self.heads, self.dim))

    def step(self, target, tokens, attends=False, query_heads=None):
        shape = (len(target), tokens) if isinstance(target, kvx.Batch) else (tokens,)
        k, q = self.rows(*shape), self.rows(*shape, heads=query_heads)
        for layer in range(self.cache.layers):
            if attends:
                target.attend(layer, q, k=k, v=k)
            else:
                target.append(layer, k, k)
            self.look()
        return target

    def fill(self, target, tokens, attends=False):
        with contextlib.suppress(*FULL):
            while True:
                self.step(target, tokens, attends)
        return target

    def fill_with(self, make):
        """Returns what `make` gave until the cache was full."""
        made = []
        with contextlib.suppress(*FULL):
            while self.peak < 4 * self.limit:
                made.append(self.call(make))
        return made

    def batch(self, size):
        return self.cache.batch(self.cache.sequence() for _ in range(size))


def history(limit_mib, layers, heads, dim, spills=False, **options):
    def register(function):
        HISTORIES[function.__name__] = (
            function,
            (limit_mib * MIB, layers, heads, dim),
            spills,
            options,
        )
        return function

    return register


def measure(name):
    """Runs a history. Returns its limit, and the most that the process grew."""
    function, shape, spills, options = HISTORIES[name]
    warnings.filterwarnings("ignore", "kvx dropped copies")
    warnings.filterwarnings("error", "kvx needs more than memory_limit")
    kvx.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        run = Watched(*shape, spill_dir=folder if spills else None, **options)
        function(run)
    return run.limit, run.peak


@history(32, 4, 4, 64, format="int4")
def short_sequences_with_exact_copies(run):
    sequences = run.fill_with(lambda: run.step(run.cache.sequence(), 40))
    for seq in sequences[::2]:
        run.call(seq.free)
    run.fill(run.cache.sequence(), 200)


@history(16, 4, 4, 64, spills=True, format="int4")
def short_sequences_that_may_spill(run):
    return [run.step(run.cache.sequence(), 40) for _ in range(500)]


@history(48, 4, 4, 64, format="int8", exact_tokens=(65536, 65536))
def every_token_exact_and_published(run):
    seq = run.step(run.cache.sequence(), 8000)
    run.call(seq.publish, range(8000))
    run.fill(seq, 100)


@history(24, 2, 8, 128, format="int4", window=16)
def a_long_prompt(run):
    return run.step(run.cache.sequence(), 9000, attends=True)


@history(16, 1, 2, 128, window=16)
def results_of_many_sizes(run):
    seq = run.cache.sequence()
    for tokens in 7000, 6000, 3000, 5000, 900, 1500:
        run.step(seq, tokens, attends=True, query_heads=8)
        seq.truncate(0)
    run.step(seq, 16_000)


@history(64, 8, 2, 64, format="int8", window=[None] + [4096] * 7)
def small_blocks_freed_between_others(run):
    batch = run.fill(run.batch(64), 16)
    for seq in list(batch)[::2]:
        run.call(seq.free)
    run.fill(run.cache.sequence(), 512)


@history(64, 4, 1, 32, format="int8", window=[None, 9000, 9000, 9000], block_size=4, sparse=True)
def edits_of_interleaved_sequences(run):
    batch = run.batch(32)
    for _ in range(1500):
        run.step(batch, 4)
    run.call(batch.reorder, [index // 2 * 2 for index in range(32)])
    for seq in list(batch)[::4]:
        run.call(seq.keep, np.arange(0, len(seq), 3))
    for seq in list(batch)[1::4]:
        run.call(seq.truncate, 0)
    run.fill(run.cache.sequence(), 2048)


@history(64, 2, 8, 64)
def growth_under_a_view(run):
    seq = run.step(run.cache.sequence(), 12_000)
    views = [seq.view(layer) for layer in range(2)]
    run.fill(seq, 512)
    return views


@history(48, 1, 1, 8, block_size=1)
def tiny_blocks(run):
    seq = run.cache.sequence()
    for _ in range(48):
        run.step(seq, 20_000)
    run.call(seq.truncate, 10)
    run.fill(run.cache.sequence(), 20_000)


@history(24, 1, 1, 8)
def forks_of_a_long_sequence(run):
    seq = run.step(run.cache.sequence(), 200_000)
    run.fill_with(seq.fork)
    run.fill(seq, 20_000)


@history(96, 8, 2, 64, format="int4")
def every_other_fork_freed(run):
    seq = run.step(run.cache.sequence(), 5000)
    forks = [run.call(seq.fork) for _ in range(13_000)]
    del forks[::2]
    run.fill(seq, 500)


@history(24, 1, 1, 8)
def matches_of_a_long_prefix(run):
    ids = np.arange(100_000)
    run.step(run.cache.sequence(), len(ids)).publish(ids)
    run.fill_with(lambda: run.cache.match(ids))


@history(24, 2, 1, 8, block_size=1, format="int4")
def very_many_sequences(run):
    run.fill_with(lambda: run.step(run.batch(50), 1))


@history(24, 1, 1, 8, block_size=2)
def prefixes_of_tiny_blocks(run):
    for prompt in range(60):
        with run.step(run.cache.sequence(), 4000) as seq:
            run.call(seq.publish, np.full(4000, prompt))
    run.fill(run.cache.sequence(), 20_000)


@history(16, 1, 2, 64)
def one_sequence_under_many_salts(run):
    seq = run.step(run.cache.sequence(), 16_000)
    for tenant in range(150):
        run.call(seq.publish, np.arange(16_000), salt=str(tenant))
    run.fill(seq, 256)


@history(24, 8, 8, 16, block_size=1, sparse=kvx.Sparse("mean", "kv_head", 500, 4, 4))
def forks_that_each_choose_blocks(run):
    seq = run.step(run.cache.sequence(), 600)
    run.fill_with(lambda: run.step(seq.fork(), 1, attends=True))


@history(32, 1, 1, 128)
def a_large_batch_over_one_prefix(run):
    seq = run.step(run.cache.sequence(), 256)
    batch = run.cache.batch(seq.fork() for _ in range(1000))
    for size in 700, 1000:
        run.step(run.cache.batch(list(batch)[:size]), 1, attends=True, query_heads=32)
    run.fill(seq, 256)


@history(24, 4, 4, 64, format="int4", model_id="m")
def loaded_snapshots(run):
    with tempfile.TemporaryDirectory() as folder:
        run.step(run.cache.sequence(), 48).save(f"{folder}/a")
        run.fill_with(lambda: run.cache.load(f"{folder}/a"))
