"""Settings that make each of mlx-lm's models tiny. A model takes those that it has a name for."""

LAYERS = 4
WIDTH = 32
HEADS = 4
KV_HEADS = 2
HEAD_DIM = 8
VOCABULARY = 128
WINDOW = 8
POSITIONS = 256
THETA = 10000.0
ALTERNATING = ["sliding_attention", "full_attention"] * 2
ROPE = {"rope_type": "default", "rope_theta": THETA}
ROPE_BY_LAYER = {"sliding_attention": ROPE, "full_attention": ROPE}
SCALED_ROPE = {**ROPE, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}


def _all(value, names):
    return dict.fromkeys(names.split(), value)


SIZES = {
    **_all(VOCABULARY, "vocab_size num_vocab embedding_size vocab_size_per_layer_input"),
    **_all(LAYERS, "num_hidden_layers num_layers n_layer n_layers num_transformer_layers"),
    **_all(WIDTH, "hidden_size hidden_dim d_model n_embd model_dim block_dim dim_model_base"),
    **_all(WIDTH, "intermediate_size intermediate_size_mlp ffn_hidden_size ff_intermediate_size"),
    **_all(WIDTH, "n_inner mlp_hidden_size block_ff_dim dense_intermediate_size"),
    **_all(POSITIONS, "max_position_embeddings n_positions n_ctx model_max_length block_size"),
    **_all(1e-5, "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon"),
    **_all(False, "tie_word_embeddings attention_bias mlp_bias use_bias use_qkv_bias"),
    **_all(1.0, "logits_scaling embedding_multiplier residual_multiplier scale_depth scale_emb"),
    **_all(1.0, "logit_scale output_multiplier lm_head_multiplier"),
    **_all(30.0, "final_logit_softcapping logits_soft_cap"),
}
ATTENTION = {
    **_all(HEADS, "num_attention_heads num_heads n_head n_heads"),
    **_all(KV_HEADS, "num_key_value_heads num_kv_heads n_kv_heads num_attention_groups"),
    **_all(HEAD_DIM, "head_dim kv_channels hidden_size_per_head query_pre_attn_scalar"),
    **_all(WINDOW, "sliding_window sliding_window_size window_size attention_window_size"),
    **_all(WINDOW, "loop_window_size attention_chunk_size"),
    **_all(THETA, "rope_theta rope_local_base_freq swa_rope_theta rotary_emb_base"),
    **_all(0.5, "partial_rotary_factor rotary_pct attention_multiplier"),
    **_all(True, "use_qk_norm qk_norm"),
    "rotary_dim": 4,
    "rope_scaling": None,
    "layer_types": ALTERNATING,
    "sliding_window_pattern": 2,
}
LATENT_ATTENTION = {
    **_all(16, "q_lora_rank kv_lora_rank"),
    **_all(HEAD_DIM, "qk_nope_head_dim v_head_dim index_head_dim"),
    **_all(True, "mla_scale_q_lora mla_scale_kv_lora"),
    "qk_rope_head_dim": 4,
    "index_n_heads": 2,
    "index_topk": 12,
}
# Each token goes to all experts, so that no rounding error can change their choice.
EXPERTS = {
    **_all(2, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_all(2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k"),
    **_all(1, "n_shared_experts num_shared_experts num_shared_expert n_group topk_group"),
    **_all(1, "decoder_sparse_step first_k_dense_replace num_dense_layers"),
    **_all(1, "interleave_moe_layer_step"),
    **_all(16, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"),
    **_all(16, "moe_shared_expert_intermediate_size expert_ffn_hidden_size share_expert_dim"),
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
RECURRENT = {
    **_all(3, "conv_kernel conv_L_cache conv1d_width mamba_d_conv linear_conv_kernel_dim"),
    **_all(8, "state_size ssm_state_size mamba_d_state mamba_d_head mamba_head_dim"),
    **_all(8, "linear_key_head_dim linear_value_head_dim time_step_rank"),
    **_all(4, "mamba_n_heads mamba_num_heads linear_num_key_heads linear_num_value_heads"),
    **_all(1, "n_groups mamba_n_groups mamba_expand group_norm_size"),
    **_all(2, "layer_group_size full_attention_interval"),
    **_all(False, "conv_bias use_conv_bias mamba_conv_bias mamba_proj_bias"),
    "mamba_d_ssm": WIDTH,
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "num_heads": HEADS,
        "head_dim": HEAD_DIM,
        "short_conv_kernel_size": 3,
    },
}
SHARED = SIZES | ATTENTION | LATENT_ATTENTION | EXPERTS | RECURRENT

_NO_GROUPS = {"num_key_value_heads": HEADS}
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_LFM2 = {
    **_CONVOLUTIONS,
    "block_multiple_of": 16,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": False,
}
_SHARED_KV = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
_GEMMA4 = {
    **_SHARED_KV,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_LONGCAT = {"num_layers": 2, "zero_expert_num": 0, "zero_expert_type": "identity"}

# What a model needs besides, or in place of, the shared settings.
OWN = {
    "afm7": {"num_kv_reuse_layers": 2},
    "apertus": {"post_norm": False},
    "baichuan_m1": {
        "sliding_window_layers": [0, 2],
        "conv_window": 2,
        "num_swa_attention_heads": 2,
        "num_swa_key_value_heads": 1,
    },
    "cohere": {"use_qk_norm": False},
    "dbrx": {
        "attn_config": {"kv_n_heads": KV_HEADS, "clip_qkv": 8, "rope_theta": THETA},
        "ffn_config": {"ffn_hidden_size": 16, "moe_num_experts": 2, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": {"factor": 2.0}},
    "deepseek_v41": {"o_groups": 2, "o_lora_rank": 8, "compress_ratios": (0,) * LAYERS},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True] * 2},
    "gear": {"layer_types": ["conv_mixer", "sliding_attention", "full_attention", "conv_mixer"]},
    "gemma2": _NO_GROUPS,  # mlx-lm cannot batch it with groups.
    "gemma3n": {
        **_SHARED_KV,
        "activation_sparsity_pattern": [0.0] * LAYERS,
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 4,
    },
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "glm_moe_dsa": {**_ROUTING, "moe_layer_freq": 1, "rope_parameters": ROPE},
    "gpt2": _NO_GROUPS,
    "gpt_bigcode": {"num_key_value_heads": None},
    "gpt_neox": _NO_GROUPS,
    "gptj": _NO_GROUPS,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan": {
        "use_mixed_mlp_moe": True,
        "use_cla": True,
        "cla_share_factor": 2,
        "rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 2.0},
    },
    "jamba": {
        **_all(1, "attn_layer_offset expert_layer_offset"),
        **_all(2, "attn_layer_period expert_layer_period"),
    },
    "laguna": {"rope_parameters": ROPE_BY_LAYER},
    "lfm2": _LFM2,
    "lfm2-vl": _LFM2,
    "lfm2_moe": {**_CONVOLUTIONS, "use_expert_bias": False},
    "lille-130m": {"n_embd": 64},
    "llama4": {"num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 0] * 2},
    "longcat_flash": {**_LONGCAT, "attention_method": "MLA"},
    "longcat_flash_ngram": {**_LONGCAT, "ngram_vocab_size_ratio": 2, "emb_neighbor_num": 3},
    "mamba2": {"time_step_limit": (0.0, 100.0)},
    "mellum": {"rope_parameters": ROPE_BY_LAYER},
    "mimo_v2_flash": {
        **_ROUTING,
        "hybrid_layer_pattern": [0, 1] * 2,
        "moe_layer_freq": [0, 1] * 2,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "swa_num_attention_heads": HEADS,
        "swa_num_key_value_heads": HEADS,
        "swa_head_dim": 16,
        "swa_v_head_dim": HEAD_DIM,
    },
    "minicpm3": {**_NO_GROUPS, "rope_scaling": {"type": "longrope"}},
    "minimax_m3_vl": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "ministral3": {"rope_parameters": SCALED_ROPE},
    "mistral3": {"rope_parameters": SCALED_ROPE},
    "mistral4": {"rope_parameters": SCALED_ROPE},
    "muse_spark": {
        "post_norm_eps": 1e-5,
        "rope_parameters": ROPE,
        "layer_rope_theta": [THETA, 0] * 2,
        "moe_hidden_size": 16,
        "num_shared_experts": 0,
    },
    "nanbeige": {"num_hidden_layers": 2, "num_loops": 2},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": [
            {"attention": attention, "ffn": {"ffn_mult": 1.0}}
            for attention in (
                {"n_heads_in_group": 2},
                {"no_op": True},
                {"n_heads_in_group": 4},
                {"n_heads_in_group": 1},
            )
        ]
    },
    "nemotron_h": {"layer_types": None, "hybrid_override_pattern": list("M*-*")},
    "olmo_hybrid": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_allow_neg_eigval": True,
    },
    "openelm": {
        "ffn_dim_divisor": 8,
        "num_query_heads": [2, 4, 4, 6],
        "num_kv_heads": [1, 2, 4, 3],
        "ffn_multipliers": [1.0] * LAYERS,
    },
    "phi3small": {"dense_attention_every_n_layers": 2, "gegelu_limit": 20.0},
    "phimoe": {
        "rope_scaling": {
            **_all([1.0] * (HEAD_DIM // 2), "short_factor long_factor"),
            **_all(1.0, "short_mscale long_mscale"),
        }
    },
    "plamo": {"n_shared_head": 2},
    "prism_hadamard_qwen35": {
        "intermediate_size": 128,
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "num_experts": 0,
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
        "modules": [
            {
                "path": "model.layers.0.mlp.down_proj",
                "embedding": False,
                "dtype": "float16",
                "block": 0,
            }
        ],
    },
    "qwen": _NO_GROUPS,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "rwkv7": _all(4, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    "spark2_5": {"rope_parameters": ROPE_BY_LAYER},
}

# A model that wraps a text model may choose its class by this type.
TEXT_MODEL_TYPES = {"mistral3": "ministral3"}


def settings_for(name):
    settings = SHARED | OWN.get(name, {})
    text_config = settings | {"model_type": TEXT_MODEL_TYPES.get(name, name)}
    return settings | {"model_type": name, "text_config": text_config}
