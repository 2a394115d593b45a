"""Every pair of features, and nearly all at once, through one speculative decoding loop."""

import itertools

import kvx
import numpy as np
import pytest
from support import model
from support.model import normal
from support.twin import DIM, HEADS, Twin

pytestmark = pytest.mark.conformance

FEATURES = ["window", "fork", "accept", "batch", "queue", "sparse", "exact", "disk"]
SIZES = 0, 1, 2, len(FEATURES) - 1, len(FEATURES)
COMBINATIONS = [c for n in SIZES for c in itertools.combinations(FEATURES, n)]
MASK, DEPTHS = model.tree([-1, 0, 0, 1, 2, 4])


@pytest.mark.sampled
@pytest.mark.parametrize("format", model.FORMATS)
@pytest.mark.parametrize("features", COMBINATIONS, ids="+".join)
def test_features_together(format, features, tmp_path):
    windowed = "window" in features
    options = {
        "format": format,
        "window": [3 if windowed else None, None],
        "sink_tokens": 2 * windowed,
        "max_rollback": 6,
        "exact_tokens": (2, 4) if "exact" in features else (0, 0),
        "sparse": kvx.Sparse("max", "kv_head", 4, 4, 4) if "sparse" in features else None,
    }
    if "disk" in features:
        options |= {"memory_limit": 6000, "spill_dir": tmp_path}
    cache = kvx.Cache(2, HEADS, DIM, block_size=model.usable_block_size(4, format), **options)
    twins = [Twin(cache, options) for _ in range(2)]
    queue = kvx.Queue() if "queue" in features else None

    def attend(seed, tokens, **shared):
        for layer in range(2):
            q, k, v = normal([seed, layer], 3, 2, tokens, HEADS, DIM)
            places = [len(twin.layers[layer]) + DEPTHS[: tokens * bool(shared)] for twin in twins]
            if "batch" in features:
                own = {"mask": MASK[None, None], "positions": np.array(places)} if shared else {}
                batch = cache.batch(twin.seq for twin in twins)
                outs = batch.attend(layer, q, k=k, v=v, queue=queue, **own)
            else:
                own = [{**shared, "positions": at} if shared else {} for at in places]
                outs = [
                    twin.seq.attend(layer, q[i], k=k[i], v=v[i], queue=queue, **own[i])
                    for i, twin in enumerate(twins)
                ]
            if queue:
                queue.sync()
            for i, twin in enumerate(twins):
                twin.add(layer, k[i], v[i])
                twin.check(layer, q[i], [outs[i]], positions=places[i], **shared)

    attend(0, 22)
    for turn in range(1, 4):
        if "fork" in features:
            twins[turn % 2] = twins[1 - turn % 2].copy(twins[1 - turn % 2].seq.fork())
        if "disk" in features:
            twins[0].seq.save(tmp_path / "snapshot")
            twins[0].seq, twins[0].was_loaded = cache.load(tmp_path / "snapshot"), True
        attend(turn, 1)
        if "accept" in features:
            attend(10 + turn, 6, mask=MASK)
            paths = [[0, 2, 4, 5], [0, 1, 3]]
            if "batch" in features:
                cache.batch(twin.seq for twin in twins).accept(6, paths)
            for twin, path in zip(twins, paths, strict=True):
                if "batch" not in features:
                    twin.seq.accept(6, path)
                twin.accept(6, path)
        for layer in range(2):
            model.poison_free_slots(cache, [twin.seq for twin in twins], layer)
            for twin in twins:
                twin.check_contents(cache, layer)
