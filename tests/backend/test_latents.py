"""Latent attention's core: the keys are weighed in place of the values."""

import kvx
import numpy as np
import pytest
from support import model
from support.caches import filled
from support.model import normal

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize("format", ["float32", "float16", "int8", "q8_0"])
@pytest.mark.parametrize("queries", [1, 19])
def test_it_equals_the_float64_model(device, format, queries):
    cache, seq = filled(70, heads=1, dim=64, value_dim=32, format=format)
    latents, rotated = model.stored(cache, seq, 0)
    q, terms = normal(1, queries, 4, 64), normal(2, 4, queries, 70)
    sent = (kvx.from_dlpack(x[None]).to(device) for x in (q, terms))
    out = kvx._core.attend_to_latents(cache.batch([seq])._native, 0, *sent, 0.1)
    expected, _ = model.attention(q, latents, latents, causal=False, scale=0.1, mask=terms)
    model.assert_close([np.asarray(out)[0]], [expected], model.tolerance(format))
    model.assert_close([np.asarray(seq._native.read_values(0, 5))], [rotated[5:]], 2e-6)


@pytest.mark.parametrize("options", [{"format": "kv4"}, {"format": "int4"}, {"sparse": True}])
def test_what_the_kernels_cannot_do_is_refused(device, options):
    cache, seq = filled(40, heads=1, **options)
    sent = (kvx.from_dlpack(x).to(device) for x in (normal(1, 1, 1, 2, 32), normal(2, 1, 2, 1, 40)))
    assert not kvx._core.can_attend_to_latents(cache._native)
    with pytest.raises(ValueError, match="latent attention takes no"):
        kvx._core.attend_to_latents(cache.batch([seq])._native, 0, *sent, 0.1)
