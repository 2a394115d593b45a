"""How errors and warnings speak of transformers."""

from .._adapter.host import Host

HOST = Host(
    constructor_name="Cache",
    append_name="update",
    tensors_name="tensors",
    model_advice="Pass the model.",
    no_layers_advice="Leave out cache=.",
    row_count_advice=(
        "Before beam search or num_return_sequences on a filled cache, call "
        "cache.batch_repeat_interleave(n); for other prompts, use a new cache."
    ),
    interrupted_advice=(
        "Call cache.crop(0) to drop that step, or cache.reset() if the model has recurrent layers. "
        "If none was, the model skips a layer or writes to one twice: leave out cache=."
    ),
    stale_explanation=(
        "was reordered, cropped or reset. Take them again, or clone() them before the edit."
    ),
    dense_refusal_advice="That option needs fused attention.",
    restorable_states=frozenset({"LinearAttentionLayer", "HybridLayer"}),
    warns_once=True,
)
