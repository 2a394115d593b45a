"""Bad arguments get a message with the value and the fix, and change nothing."""

import kvx
import numpy as np
import pytest
from support.caches import filled
from support.model import contents, normal

pytestmark = pytest.mark.conformance

K, Q = normal(1, 5, 2, 32), normal(2, 5, 4, 32)
READ_ONLY = np.broadcast_to(Q, Q.shape)
OVERLAPPING = np.lib.stride_tricks.as_strided(Q.copy(), Q.shape, (4, 128, 4))


def fused(**options):
    return lambda cache, seq: seq.attend(0, **{"q": Q, "k": K, "v": K, **options})


def packed(counts, **options):
    return lambda cache, seq: cache.batch([seq]).attend(0, Q, counts=counts, **options)


CASES = [
    (lambda c, s: s.append(2, K, K), IndexError, "append: layer is 2 .* layers 0 to 1"),
    (lambda c, s: s.append(-1, K, K), IndexError, "layer is -1"),
    (lambda c, s: s.append(2**70, K, K), ValueError, "layer is 1180591620717411303424"),
    (lambda c, s: s.append(0.0, K, K), TypeError, "layer is 0.0 but must be an integer"),
    (lambda c, s: s.append(None, K, K), TypeError, "layer is None"),
    (lambda c, s: s.append(0, K.swapaxes(0, 1), K), ValueError, r"\(2, 5, 32\).*swap the first"),
    (lambda c, s: s.append(0, K[0], K[0]), ValueError, "needs a token axis"),
    (lambda c, s: s.append(0, K[None], K[None]), ValueError, "needs cache.batch"),
    (lambda c, s: s.append(0, K, K[..., :8]), ValueError, r"v has shape \(5, 2, 8\)"),
    (lambda c, s: s.append(0, K, K[:4]), ValueError, "k has 5 tokens but v has 4"),
    (lambda c, s: s.append(0, K, K.astype("d")), TypeError, "v is float64 but must be float32"),
    (lambda c, s: s.append(0, K.astype(">f4"), K), TypeError, "k .* byte order.*newbyteorder"),
    (lambda c, s: s.append(0, K.astype(object), K), TypeError, "k cannot be shared"),
    (lambda c, s: s.append(0, np.ma.masked_array(K), K), TypeError, "masked array"),
    (lambda c, s: s.append(0, K.tolist(), K), TypeError, "k is of type list.*numpy.asarray"),
    (lambda c, s: s.append(0, K, None), TypeError, "v is of type NoneType"),
    (lambda c, s: s.append(0, *[np.broadcast_to(K[0], (2**31, 2, 32))] * 2), ValueError, "limit"),
    (fused(v=None), ValueError, "k is given alone"),
    (fused(q=Q[:, :3]), ValueError, r"q has shape \(5, 3, 32\).*a multiple of 2"),
    (fused(q=Q[:, :0]), ValueError, r"q has shape \(5, 0, 32\)"),
    (fused(q=normal(0, 30, 2, 32)), ValueError, "q has 30 tokens but the layer holds only 25"),
    (fused(scale=np.nan), ValueError, "scale is nan"),
    (fused(scale="1"), TypeError, "scale is '1' but must be a number"),
    (fused(softcap=0), ValueError, "softcap is 0"),
    (fused(causal="no"), TypeError, "causal is 'no' but must be True or False"),
    (fused(mask=np.ones((5, 26), bool)), ValueError, r"mask has shape \(5, 26\).*at most 25"),
    (fused(mask=np.ones((4, 25), bool)), ValueError, r"mask has shape \(4, 25\)"),
    (fused(mask=np.ones((2, 5, 25), bool)), ValueError, r"mask has shape \(2, 5, 25\)"),
    (fused(mask=np.ones((5, 25), int)), TypeError, "mask is int64 but must be bool"),
    (fused(sink_logits=np.ones(2)), ValueError, r"sink_logits has shape \(2,\) but must be \(4,\)"),
    (fused(sink_logits=np.ones(4, int)), TypeError, "sink_logits is int64"),
    (fused(out=K.copy()), ValueError, r"out has shape \(5, 2, 32\) but must have shape"),
    (fused(out=READ_ONLY), ValueError, "out is read-only"),
    (fused(out=OVERLAPPING), ValueError, "elements of out share memory"),
    (packed([4]), ValueError, "counts adds up to 4 but q has 5"),
    (packed([5, 0]), ValueError, "counts has 2 entries but the batch has 1"),
    (packed([-1]), ValueError, "counts holds -1"),
    (packed([5.0]), TypeError, "an entry of counts is 5.0"),
    (packed(5), TypeError, "counts is 5 but must be a list"),
    (packed(None), ValueError, "If it is packed, pass counts="),
    (packed([5], k=K[:2], v=K[:2]), ValueError, "q has 5 tokens but k has 2"),
    (packed([5], mask=np.ones((5, 20), bool)), ValueError, r"\(batch, heads, queries, tokens\)"),
    (lambda c, s: s.read(0, 0, 21), IndexError, "stop is 21, but layer 0 holds 20"),
    (lambda c, s: s.read(0, -1), IndexError, "start is -1"),
    (lambda c, s: s.read(0, dtype="int8"), TypeError, "dtype is 'int8'"),
    (lambda c, s: s.read(0, like=[]), TypeError, "like is of type list"),
    (lambda c, s: s.truncate(21), ValueError, "length is 21 but must be from 0 to 20"),
    (lambda c, s: s.truncate(-1), ValueError, "length is -1"),
    (lambda c, s: s.length(2), IndexError, "layer is 2"),
    (lambda c, s: s.block_table(2), IndexError, "layer is 2"),
    (lambda c, s: c.buffers(2), IndexError, "layer is 2"),
    (lambda c, s: c.reserve(-1), ValueError, "tokens is -1"),
    (lambda c, s: c.batch([s, s]), ValueError, "entries 0 and 1 are the same sequence"),
    (lambda c, s: c.batch([s, filled(1)[1]]), ValueError, "sequence 1 belongs to another cache"),
    (lambda c, s: c.batch([s, 1]), TypeError, "entry 1 is of type int"),
    (lambda c, s: c.batch(s), TypeError, "must be a list of sequences"),
    (lambda c, s: kvx.set_num_threads(0), ValueError, "count is 0 but must be from 1 to 1024"),
    (lambda c, s: kvx.ops.rotate(K[..., :0]), ValueError, r"x has shape \(5, 2, 0\)"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_a_bad_call(call, error, message):
    cache, seq = filled(20, layers=2, format="int8")
    before = contents(seq, 2), cache.stats(), cache.generation
    with pytest.raises(error, match=message):
        call(cache, seq)
    assert (contents(seq, 2), cache.stats(), cache.generation) == before


@pytest.mark.cpu_only("it is about the CPU")
def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("KVX_ISA", "mmx")
    with pytest.raises(ValueError, match=r"KVX_ISA is 'mmx', but this CPU runs only .*portable"):
        kvx.Cache(1, 1, 1)
