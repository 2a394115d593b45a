"""How errors and warnings speak of mlx-lm."""

from .._adapter.host import Host

HOST = Host(
    constructor_name="make_prompt_cache",
    append_name="update_and_fetch",
    tensors_name="arrays",
    model_advice="Pass the model that mlx_lm.load returns.",
    no_layers_advice="Use mlx-lm's own cache.",
    row_count_advice="Use a new cache.",
    interrupted_advice="Call trim_prompt_cache(cache, 0) to drop that step.",
    stale_explanation="last changed. Use the ones that update_and_fetch returned last.",
    dense_refusal_advice="Leave it out.",
    restorable_states=frozenset({"ArraysCache"}),
    warns_once=False,
)
