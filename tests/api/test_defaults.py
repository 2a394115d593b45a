"""The defaults that users are shown are those of the library, and have not changed."""

import inspect
import re

import kvx
import pytest
from support.paths import ROOT

CACHE = {"format": "float16", "device": "cpu", "block_size": 16, "max_rollback": 64}
SPARSE = {
    "anchor": "quest",
    "retrieval": "kv_head",
    "pick_tokens": 3008,
    "init_tokens": 64,
    "local_tokens": 1024,
    "anchor_samples": 4,
    "layer_step": 1,
    "token_step": 1,
    "layer_offset": 0,
}
SKETCH = {"threshold": 0.8, "pick_tokens": 32, "init_tokens": 4, "local_tokens": 32}


def default_of(function, name):
    return inspect.signature(function).parameters[name].default


def documented(page, heading):
    """Reads a page's tables of options from a heading on. A row may list several."""
    found, text = {}, (ROOT / "docs" / page).read_text().partition(heading)[2]
    for row in re.findall(r"^\| (`.*?) \| (.*?) \|", text, re.M):
        names = re.findall(r"`(\w+)`", row[0])
        values = re.findall(r"[\w.]+", row[1])
        found = dict(zip(names, values, strict=False)) | found  # the first mention counts
    return found


def test_signatures_show_values():
    # The block size follows the format, so a cache shows it.
    shown = {name: default_of(kvx.Cache, name) for name in CACHE}
    assert shown | {"block_size": kvx.Cache(1, 1, 32).block_size} == CACHE
    for function in kvx.cuda.Plan, kvx.cuda.supports, kvx.cuda.workspace_bytes:
        assert default_of(function, "queries") == 1


def test_the_sparse_defaults():
    assert {name: getattr(kvx.Sparse(), name) for name in SPARSE} == SPARSE
    for name in "pick_tokens", "init_tokens", "local_tokens", "anchor_samples":
        assert re.search(rf"{name}: .*; {SPARSE[name]} by default", kvx.Sparse.__doc__)


def test_the_sketch_defaults():
    assert {name: getattr(kvx.Sparse("sketch"), name) for name in SKETCH} == SKETCH
    assert kvx.Cache(1, 1, 32, sparse=kvx.Sparse("sketch")).block_size == 64


@pytest.mark.parametrize(
    ("page", "heading", "defaults", "names"),
    [
        ("api.md", "#", CACHE, ["format", "block_size", "max_rollback"]),
        ("long-context.md", "## Block anchors", SPARSE, SPARSE),
        ("long-context.md", "## The sketch", SKETCH, SKETCH),
    ],
)
def test_the_docs_give_the_defaults(page, heading, defaults, names):
    found = documented(page, heading)
    assert {name: found[name] for name in names} == {name: str(defaults[name]) for name in names}
