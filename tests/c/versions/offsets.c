/* The released fields of every struct keep their places, and no struct has padding. A failure here
 * is a compiler's error. Add a field to this list when it is released. */
#include <stddef.h>

/* DLPack's own structs do have padding. */
#include "dlpack/dlpack.h"

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include <kvx/kvx.h>
#pragma GCC diagnostic pop

/* Every field has 8 bytes, so `index` gives its offset. C99 has no static assertion, but it refuses
 * an array with a negative size. */
#define FIELD(type, index, field)         \
  typedef char type##_##field##_has_moved \
      [offsetof(type, field) == 8 * (index) && sizeof(((type*)0)->field) == 8 ? 1 : -1]

FIELD(kvx_layer_options, 0, size);
FIELD(kvx_layer_options, 1, kv_heads);
FIELD(kvx_layer_options, 2, head_dim);
FIELD(kvx_layer_options, 3, value_dim);
FIELD(kvx_layer_options, 4, key_format);
FIELD(kvx_layer_options, 5, value_format);
FIELD(kvx_layer_options, 6, key_scales);
FIELD(kvx_layer_options, 7, value_scales);
FIELD(kvx_layer_options, 8, key_scale_count);
FIELD(kvx_layer_options, 9, value_scale_count);
FIELD(kvx_layer_options, 10, rotate);
FIELD(kvx_layer_options, 11, window);

FIELD(kvx_sparse_options, 0, size);
FIELD(kvx_sparse_options, 1, anchor);
FIELD(kvx_sparse_options, 2, anchor_samples);
FIELD(kvx_sparse_options, 3, retrieval);
FIELD(kvx_sparse_options, 4, pick_tokens);
FIELD(kvx_sparse_options, 5, init_tokens);
FIELD(kvx_sparse_options, 6, local_tokens);
FIELD(kvx_sparse_options, 7, layer_step);
FIELD(kvx_sparse_options, 8, token_step);
FIELD(kvx_sparse_options, 9, layer_offset);

FIELD(kvx_cache_options, 0, size);
FIELD(kvx_cache_options, 1, layers);
FIELD(kvx_cache_options, 2, layer_options);
FIELD(kvx_cache_options, 3, layer_option_count);
FIELD(kvx_cache_options, 4, format);
FIELD(kvx_cache_options, 5, device);
FIELD(kvx_cache_options, 6, block_size);
FIELD(kvx_cache_options, 7, sink_tokens);
FIELD(kvx_cache_options, 8, max_rollback);
FIELD(kvx_cache_options, 9, exact_first);
FIELD(kvx_cache_options, 10, exact_last);
FIELD(kvx_cache_options, 11, memory_limit);
FIELD(kvx_cache_options, 12, spill_dir);
FIELD(kvx_cache_options, 13, model_id);
FIELD(kvx_cache_options, 14, sparse);
FIELD(kvx_cache_options, 15, metal_queue);
FIELD(kvx_cache_options, 16, spill_to_host);

FIELD(kvx_stats, 0, size);
FIELD(kvx_stats, 1, used_bytes);
FIELD(kvx_stats, 2, resident_bytes);
FIELD(kvx_stats, 3, reserved_bytes);
FIELD(kvx_stats, 4, spilled_bytes);
FIELD(kvx_stats, 5, exact_bytes);
FIELD(kvx_stats, 6, used_blocks);
FIELD(kvx_stats, 7, free_blocks);
FIELD(kvx_stats, 8, prefix_blocks);
FIELD(kvx_stats, 9, sequences);
FIELD(kvx_stats, 10, prefix_hits);
FIELD(kvx_stats, 11, prefix_hit_tokens);

FIELD(kvx_planes, 0, size);
FIELD(kvx_planes, 1, format);
FIELD(kvx_planes, 2, rotated);
FIELD(kvx_planes, 3, codes);
FIELD(kvx_planes, 4, scales);
FIELD(kvx_planes, 5, static_scales);

FIELD(kvx_attend_options, 0, size);
FIELD(kvx_attend_options, 1, k);
FIELD(kvx_attend_options, 2, v);
FIELD(kvx_attend_options, 3, mask);
FIELD(kvx_attend_options, 4, positions);
FIELD(kvx_attend_options, 5, sink_logits);
FIELD(kvx_attend_options, 6, lse);
FIELD(kvx_attend_options, 7, scale);
FIELD(kvx_attend_options, 8, softcap);
FIELD(kvx_attend_options, 9, causal);
FIELD(kvx_attend_options, 10, dense);
FIELD(kvx_attend_options, 11, sparse);
FIELD(kvx_attend_options, 12, blocks);
FIELD(kvx_attend_options, 13, importance);

FIELD(kvx_plan_options, 0, size);
FIELD(kvx_plan_options, 1, query_heads);
FIELD(kvx_plan_options, 2, max_tokens);
FIELD(kvx_plan_options, 3, queries);

FIELD(kvx_draft_options, 0, size);
FIELD(kvx_draft_options, 1, rewind);
FIELD(kvx_draft_options, 2, rewinds);
FIELD(kvx_draft_options, 3, slot_remap);
FIELD(kvx_draft_options, 4, batch_slots);
FIELD(kvx_draft_options, 5, block_table);
FIELD(kvx_draft_options, 6, head_major);

FIELD(kvx_pool_options, 0, size);
FIELD(kvx_pool_options, 1, key_scale);
FIELD(kvx_pool_options, 2, value_scale);
FIELD(kvx_pool_options, 3, window);
FIELD(kvx_pool_options, 4, sink_tokens);
