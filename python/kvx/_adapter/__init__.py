"""The policy that `kvx.transformers` and `kvx.mlx_lm` share. Nothing here imports a framework.

A *host* is the library that runs the model: transformers or mlx-lm. Each adapter subclasses
`Adapter`, `ModelReader`, `ModelBatch` and `LayerView` with what is particular to its host, in its
files _host_adapter.py, _reader.py, _batch.py and _view.py. A rule for both hosts belongs here.

    host.py         Host: the words in which errors name a host's functions and give advice
    layout.py       ModelLayout: the shapes and windows of a model's layers
    model_cache.py  ModelCache: a kvx.Cache for one layout and the user's options
    sharing.py      SharedCaches: which requests get the same ModelCache
    batch.py        ModelBatch: a sequence for each row of the model's batch, and edits to them
    view.py         LayerView: the tokens that one layer shows the model in one forward pass
    calls.py        ModelCall: the ids and other inputs of the forward pass that is running
    origin.py       Origin: where a row's keys came from, and so whether they may be shared
    fed_ids.py      FedIds: the ids in an origin
    repeats.py      whether those ids are fed a second time
    maker.py        Maker: the model in an origin, and whether it has changed
    reader.py       ModelReader: what is read from a model, and the id that follows
    former_id.py    the first part of that id
    settings.py     the settings in its second part
    rope.py         the RoPE settings in a config
    prefixes.py     PrefixScope: what a request may match and publish
    stops.py        the places in a prompt at which windows and recurrent states are kept
    snapshots.py    the options that a snapshot was saved with
    shift.py        finding a model's RoPE, for `shift=True`
    adapter.py      Adapter: model_id, match, publish, save and load
    pool.py         SharedPool and Request: one memory for a model, and a prompt's way through it
"""
