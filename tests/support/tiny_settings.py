"""The settings that make transformers' configs small. `every_model` applies them."""

LAYERS = 4

_NAMES_BY_VALUE = [
    (128, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (0, "pad_token_id"),
    (1, "bos_token_id eos_token_id decoder_start_token_id"),
    (256, "max_position_embeddings n_positions max_seq_len"),
    (True, "is_decoder"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers decoder_layers"),
    (LAYERS, "num_decoder_layers"),
    # An encoder gets other sizes, which a decoder that runs alone must not take for its own.
    (LAYERS + 1, "encoder_layers num_encoder_layers"),
    (2, "encoder_attention_heads"),
    (1, "depth"),
    (64, "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim"),
    (64, "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff d_inner"),
    (64, "dim_ff intermediate_size_mlp dense_intermediate_size mlp_only_intermediate_size"),
    (64, "hidden_size_global"),
    (8, "hidden_size_per_layer_input"),
    # Attention
    (4, "num_attention_heads n_head n_heads num_heads attention_heads"),
    (4, "decoder_attention_heads"),
    (2, "num_key_value_heads"),
    (16, "head_dim v_head_dim kv_channels dim_head d_head"),
    (8, "sliding_window sliding_window_size attention_window_size attention_chunk_size"),
    (8, "rotary_dim"),
    # Sliding layers get another shape than the rest, in a model that allows it.
    (2, "swa_num_attention_heads"),
    (1, "swa_num_key_value_heads"),
    (32, "swa_head_dim"),
    (16, "q_lora_rank kv_lora_rank o_lora_rank"),
    (8, "qk_rope_head_dim qk_nope_head_dim"),
    (2, "index_n_heads index_num_heads"),
    (16, "index_head_dim"),
    (8, "index_topk"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk"),
    (1, "n_group topk_group first_k_dense_replace"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (16, "moe_shared_expert_intermediate_size shared_experts_intermediate_size"),
    (16, "expert_ffn_hidden_size"),
    # Recurrent layers
    (16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim"),
    (2, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size mamba_chunk_size"),
]
# A config gets each of these that it has.
SMALL_SETTINGS = {name: value for value, names in _NAMES_BY_VALUE for name in names.split()}

_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"] * 2
_SHARED_KV = {"layer_types": _SLIDING_THEN_FULL, "num_kv_shared_layers": 2}
_EVERY_OTHER_LAYER = {"attn_layer_period": 2, "attn_layer_offset": 1}

# What some configs need besides: to be valid, to be small, or to keep what is special about them.
SETTINGS_OF_MODEL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "cohere_compass_text": {
        "layer_types": _SLIDING_THEN_FULL,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
            for kind in _SLIDING_THEN_FULL
        },
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "dots3_note_text": {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 32,
    },
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 64},
    "gemma4_text": _SHARED_KV | {"global_head_dim": 32},
    "gemma4_unified_text": _SHARED_KV | {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "inkling2_loop_text": {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
    },
    "jamba": _EVERY_OTHER_LAYER,
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "kv_source_layers": [0, 1, 2, 1],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "phi4_multimodal_audio": {
        "num_blocks": 1,
        "ext_pw_out_channel": 64,
        "depthwise_separable_out_channel": 64,
        "nemo_conv_channels": 64,
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * 2},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xlm": {"pad_index": 1},
    "xlstm": {"embedding_dim": 128, "hidden_size": 128, "num_blocks": LAYERS, "num_heads": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}
