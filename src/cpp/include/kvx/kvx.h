/* The C ABI of kvx. docs/embedding.md introduces it; the calls mean what those of docs/api.md do.
 *
 * A call that fails returns a status, leaves a message in kvx_last_error, and has changed nothing.
 * Any thread may call anything. Tensors are [tokens, heads, dim], and stay the caller's.
 *
 * Every struct starts with its size, so that a program keeps working when later versions add
 * fields. Start each options struct from its kvx_*_defaults(). A null pointer to options that have
 * no required field means the defaults.
 * - With a later library, the fields that the program's struct lacks take their defaults, and kvx
 *   neither reads nor writes past `size`.
 * - With an earlier library, an option that it does not know must be 0, or the call fails. In a
 *   struct that kvx fills, the fields that it does not know become 0.
 *
 * To add a field:
 * - Put it at the end of its struct. Never move, retype or remove a field.
 * - Make it an int64_t, a double or a pointer. A smaller type would leave padding, which a later
 *   library would take for the next new field.
 * - Give it the default that means what kvx did without it. Let that be 0 if it can be, so that a
 *   program that leaves the field alone also runs with an earlier library. */
#ifndef KVX_KVX_H_
#define KVX_KVX_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "defaults.h"
#include "dlpack/dlpack.h"
#include "export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t kvx_status;
enum {
  KVX_OK = 0,
  KVX_ERROR_VALUE = 1, /* also a null, freed or wrong handle */
  KVX_ERROR_TYPE = 2,
  KVX_ERROR_INDEX = 3,
  KVX_ERROR_CACHE_FULL = 4,
  KVX_ERROR_SNAPSHOT = 5,
  KVX_ERROR_DEVICE = 6,
  KVX_ERROR_OUT_OF_MEMORY = 7,
  KVX_ERROR_INTERNAL = 8
};

/* As a `stop`, this means up to the end. As a `layer`, it means all layers. */
enum { KVX_ALL = -1 };

/* Handles. They may be freed in any order, and freeing a null one does nothing. */
typedef struct kvx_cache kvx_cache;
typedef struct kvx_sequence kvx_sequence;
typedef struct kvx_batch kvx_batch;
typedef struct kvx_plan kvx_plan;

/* A tensor that kvx made. It keeps its memory alive until kvx_tensor_free, or its own deleter. */
typedef struct DLManagedTensorVersioned kvx_tensor;

/* ---- The library ---- */

/* Returns the library's version, such as "0.1.0". */
KVX_API const char* kvx_version(void);
/* Returns the message of this thread's latest failed call. It lasts until the next one fails. */
KVX_API const char* kvx_last_error(void);
/* If that call failed with KVX_ERROR_CACHE_FULL, these return the bytes that it asked for, and
 * those that memory_limit leaves. They return -1 where there is no such figure. */
KVX_API int64_t kvx_last_needed_bytes(void);
KVX_API int64_t kvx_last_available_bytes(void);
KVX_API void kvx_tensor_free(kvx_tensor* tensor);
/* Returns KVX_OK if this build can use that device here. If not, the message says why. */
KVX_API kvx_status kvx_check_device(const char* device);

KVX_API kvx_status kvx_set_num_threads(int64_t count);
KVX_API int64_t kvx_get_num_threads(void);
/* Calls task(argument, i) for each i below `count`, on any threads, and returns when all have.
 * While it waits, its thread must make no other kvx call: isolate it in a pool that steals work. */
typedef void (*kvx_parallel_for)(void* context, size_t count,
                                 void (*task)(void* argument, size_t index), void* argument);
/* Makes all threads' later calls run their kernels through `function`, so that kvx starts no thread
 * of its own. A null `function` undoes that. */
KVX_API kvx_status kvx_set_parallel_for(kvx_parallel_for function, void* context);
/* Makes this thread's later calls, and no other's, run on `count` threads through `function`. That
 * overrides both settings above. A null `function`, with a `count` of 0, takes the threads back. */
KVX_API kvx_status kvx_lend_threads(kvx_parallel_for function, void* context, int64_t count);

/* Makes a cudaStream_t this thread's current stream for that GPU. Null is the default stream. */
KVX_API kvx_status kvx_set_cuda_stream(void* stream, int32_t device);
/* Waits for that GPU. It returns KVX_ERROR_INDEX if a kernel met a bad index. */
KVX_API kvx_status kvx_cuda_synchronize(int32_t device);

/* Makes this thread's later calls encode their work into an id<MTLCommandBuffer>, and return
 * without waiting. `encoder` is its open id<MTLComputeCommandEncoder>, or null if it has none. kvx
 * retains both until the next call of this. Null for both makes calls wait again. See
 * docs/metal.md. */
KVX_API kvx_status kvx_set_metal_commands(void* command_buffer, void* encoder);

/* ---- Caches ---- */

enum { KVX_SHIFT_NONE, KVX_SHIFT_HALF, KVX_SHIFT_INTERLEAVED };

typedef struct kvx_layer_options {
  size_t size;
  int64_t kv_heads, head_dim;
  int64_t value_dim;                      /* 0 for head_dim */
  const char *key_format, *value_format;  /* null for the cache's `format` */
  const float *key_scales, *value_scales; /* static scales: one, or one for each head */
  int64_t key_scale_count, value_scale_count;
  int64_t rotate; /* 1, 0, or -1 for the format's default */
  int64_t window; /* 0 for none */
  int64_t shift; /* how RoPE pairs the channels, if the sinks are to stand just before the window */
  const double* rope_frequencies; /* for `shift`: radians a position, for each pair */
  int64_t rope_frequency_count;
} kvx_layer_options;

static inline kvx_layer_options kvx_layer_defaults(int64_t kv_heads, int64_t head_dim) {
  kvx_layer_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  options.kv_heads = kv_heads;
  options.head_dim = head_dim;
  options.rotate = -1;
  return options;
}

enum {
  KVX_ANCHOR_QUEST,
  KVX_ANCHOR_MEAN,
  KVX_ANCHOR_MAX,
  KVX_ANCHOR_FIXED,
  KVX_ANCHOR_DYNAMIC,
  KVX_ANCHOR_SKETCH
};
enum { KVX_RETRIEVAL_LAYER, KVX_RETRIEVAL_KV_HEAD, KVX_RETRIEVAL_QUERY_HEAD };

typedef struct kvx_sparse_options {
  size_t size;
  int64_t anchor, anchor_samples; /* in attention, these two must be the cache's */
  int64_t retrieval, pick_tokens, init_tokens, local_tokens, layer_step, token_step, layer_offset;
  double threshold; /* for KVX_ANCHOR_SKETCH, where 0 is dense; else 0 */
} kvx_sparse_options;

static inline kvx_sparse_options kvx_sparse_defaults(void) {
  kvx_sparse_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  options.anchor = KVX_DEFAULT_ANCHOR_;
  options.anchor_samples = KVX_DEFAULT_ANCHOR_SAMPLES_;
  options.retrieval = KVX_DEFAULT_RETRIEVAL_;
  options.pick_tokens = KVX_DEFAULT_PICK_TOKENS_;
  options.init_tokens = KVX_DEFAULT_INIT_TOKENS_;
  options.local_tokens = KVX_DEFAULT_LOCAL_TOKENS_;
  options.layer_step = KVX_DEFAULT_LAYER_STEP_;
  options.token_step = KVX_DEFAULT_TOKEN_STEP_;
  return options;
}

/* Start from this for KVX_ANCHOR_SKETCH, and set a block_size of 64. */
static inline kvx_sparse_options kvx_sketch_defaults(void) {
  kvx_sparse_options options = kvx_sparse_defaults();
  options.anchor = KVX_ANCHOR_SKETCH;
  options.threshold = KVX_DEFAULT_THRESHOLD_;
  options.pick_tokens = KVX_DEFAULT_SKETCH_PICK_TOKENS_;
  options.init_tokens = KVX_DEFAULT_SKETCH_INIT_TOKENS_;
  options.local_tokens = KVX_DEFAULT_SKETCH_LOCAL_TOKENS_;
  return options;
}

typedef struct kvx_cache_options {
  size_t size;
  int64_t layers;
  const kvx_layer_options* layer_options;
  int64_t layer_option_count; /* 1 for all layers, or `layers` */
  const char* format;
  const char* device;
  int64_t block_size, sink_tokens, max_rollback;
  int64_t exact_first, exact_last; /* both -1 for the format's default */
  int64_t memory_limit;            /* in bytes; -1 for none */
  const char* spill_dir;
  const char* model_id;
  const kvx_sparse_options* sparse;
  void* metal_queue;     /* an id<MTLCommandQueue>, which the cache retains; null for its own */
  int64_t spill_to_host; /* for CUDA: 1 instead of a spill_dir */
  const char* precision; /* "exact" or "fast"; null for "fast" only with kv4 or sketches */
} kvx_cache_options;

/* `each_layer` must last until kvx_cache_create. */
static inline kvx_cache_options kvx_cache_defaults(int64_t layers,
                                                   const kvx_layer_options* each_layer) {
  kvx_cache_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  options.layers = layers;
  options.layer_options = each_layer;
  options.layer_option_count = 1;
  options.format = KVX_DEFAULT_FORMAT_;
  options.device = KVX_DEFAULT_DEVICE_;
  options.block_size = KVX_DEFAULT_BLOCK_SIZE_;
  options.max_rollback = KVX_DEFAULT_MAX_ROLLBACK_;
  options.exact_first = -1;
  options.exact_last = -1;
  options.memory_limit = -1;
  return options;
}

typedef struct kvx_stats {
  size_t size; /* set it before the call */
  int64_t used_bytes, resident_bytes, reserved_bytes, spilled_bytes, exact_bytes;
  int64_t used_blocks, free_blocks, prefix_blocks, sequences, prefix_hits, prefix_hit_tokens;
  int64_t available_tokens; /* for a new sequence; -1 with no memory_limit, or with spilling */
} kvx_stats;

/* A layer's keys, or its values. On Metal, a tensor's `data` is its id<MTLBuffer>. */
typedef struct kvx_planes {
  size_t size; /* set it before the call */
  const char* format;
  int64_t rotated;
  kvx_tensor* codes;         /* [slots, heads, dim]; bytes for the block formats */
  kvx_tensor* scales;        /* [slots, heads], or null */
  kvx_tensor* static_scales; /* [heads] on the host, or null */
} kvx_planes;

KVX_API kvx_status kvx_cache_create(const kvx_cache_options* options, kvx_cache** cache);
/* The cache's memory is released once its last sequence is freed too. */
KVX_API kvx_status kvx_cache_free(kvx_cache* cache);
KVX_API kvx_status kvx_cache_reserve(kvx_cache* cache, int64_t tokens);
KVX_API kvx_status kvx_cache_clear(kvx_cache* cache);
/* Answers a memory warning: drops unused prefixes, returns free pages and, with `spill`, moves the
 * rest to spill_dir. `released_bytes` may be null. */
KVX_API kvx_status kvx_cache_release_memory(kvx_cache* cache, bool spill, int64_t* released_bytes);
KVX_API kvx_status kvx_cache_stats(kvx_cache* cache, kvx_stats* stats);
/* Planes and block tables are current until the generation changes. */
KVX_API kvx_status kvx_cache_planes(kvx_cache* cache, int64_t layer, kvx_planes* keys,
                                    kvx_planes* values);
KVX_API kvx_status kvx_cache_generation(kvx_cache* cache, uint64_t* generation);

/* Counts the buffers that the cache's kernels use, and puts up to `capacity` of them in `buffers`,
 * for a residency set. Each tensor's `data` is an id<MTLBuffer>. Other devices have none. */
KVX_API kvx_status kvx_cache_metal_buffers(kvx_cache* cache, kvx_tensor** buffers, int64_t capacity,
                                           int64_t* count);

typedef struct kvx_compile_options {
  size_t size;
  int64_t query_heads, queries;
  int64_t has_mask, has_softcap, has_alibi;
} kvx_compile_options;

static inline kvx_compile_options kvx_compile_defaults(int64_t query_heads, int64_t queries) {
  kvx_compile_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  options.query_heads = query_heads;
  options.queries = queries;
  return options;
}

/* Compiles the Metal pipelines of such steps now. Other devices have nothing to compile. */
KVX_API kvx_status kvx_cache_compile(kvx_cache* cache, const kvx_compile_options* options);

/* ---- Sequences ---- */

typedef struct kvx_attend_options {
  size_t size;
  const DLTensor *k, *v; /* tokens to append first */
  const DLTensor *mask, *positions, *sink_logits;
  const DLTensor* lse; /* float32; where to put the log-sum-exp */
  const double* scale; /* null for 1 / sqrt(head size) */
  double softcap;      /* 0 for none */
  int64_t causal;
  int64_t dense; /* any one of these three replaces the cache's sparse rule */
  const kvx_sparse_options* sparse;
  const DLTensor* blocks;
  int64_t importance;
  double alibi; /* ALiBi's greatest bias; 0 for none */
} kvx_attend_options;

static inline kvx_attend_options kvx_attend_defaults(void) {
  kvx_attend_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  options.causal = 1;
  return options;
}

KVX_API kvx_status kvx_sequence_create(kvx_cache* cache, kvx_sequence** sequence);
KVX_API kvx_status kvx_sequence_fork(kvx_sequence* sequence, kvx_sequence** fork);
KVX_API kvx_status kvx_sequence_free(kvx_sequence* sequence);
/* Counts the tokens in one layer or, for KVX_ALL, those that every layer holds. */
KVX_API kvx_status kvx_sequence_length(kvx_sequence* sequence, int64_t layer, int64_t* length);
KVX_API kvx_status kvx_sequence_position(kvx_sequence* sequence, int64_t* position);

KVX_API kvx_status kvx_sequence_append(kvx_sequence* sequence, int64_t layer, const DLTensor* k,
                                       const DLTensor* v);
KVX_API kvx_status kvx_sequence_attend(kvx_sequence* sequence, int64_t layer, const DLTensor* q,
                                       const DLTensor* out, const kvx_attend_options* options);

KVX_API kvx_status kvx_sequence_truncate(kvx_sequence* sequence, int64_t length);
KVX_API kvx_status kvx_sequence_accept(kvx_sequence* sequence, int64_t drafted,
                                       const int64_t* indices, int64_t count);
KVX_API kvx_status kvx_sequence_keep(kvx_sequence* sequence, const int64_t* indices, int64_t count);

KVX_API kvx_status kvx_sequence_read(kvx_sequence* sequence, int64_t layer, int64_t start,
                                     int64_t stop, DLDataType dtype, bool exact, kvx_tensor** k,
                                     kvx_tensor** v);
KVX_API kvx_status kvx_sequence_write(kvx_sequence* sequence, int64_t layer, int64_t start,
                                      const DLTensor* k, const DLTensor* v);
/* `codes` is the keys, the values, the keys' scales and the values' scales. Scales may be null. */
KVX_API kvx_status kvx_sequence_read_codes(kvx_sequence* sequence, int64_t layer, int64_t start,
                                           int64_t stop, kvx_tensor* codes[4]);
KVX_API kvx_status kvx_sequence_write_codes(kvx_sequence* sequence, int64_t layer, int64_t start,
                                            const DLTensor* const codes[4]);
KVX_API kvx_status kvx_sequence_view(kvx_sequence* sequence, int64_t layer, kvx_tensor** k,
                                     kvx_tensor** v);
KVX_API kvx_status kvx_sequence_block_table(kvx_sequence* sequence, int64_t layer,
                                            kvx_tensor** table);

/* The calls from here to kvx_sequence_chosen_blocks need a sparse cache. */
KVX_API kvx_status kvx_sequence_read_importance(kvx_sequence* sequence, int64_t layer,
                                                int64_t start, int64_t stop,
                                                kvx_tensor** importance);
KVX_API kvx_status kvx_sequence_write_importance(kvx_sequence* sequence, int64_t layer,
                                                 int64_t start, const DLTensor* importance);
KVX_API kvx_status kvx_sequence_add_importance(kvx_sequence* sequence, int64_t layer, int64_t start,
                                               const DLTensor* importance);
KVX_API kvx_status kvx_sequence_clear_importance(kvx_sequence* sequence, int64_t layer);
KVX_API kvx_status kvx_sequence_read_anchors(kvx_sequence* sequence, int64_t layer, int64_t start,
                                             int64_t stop, kvx_tensor** anchors);
KVX_API kvx_status kvx_sequence_write_anchors(kvx_sequence* sequence, int64_t layer, int64_t start,
                                              const DLTensor* anchors);
KVX_API kvx_status kvx_sequence_rebuild_anchors(kvx_sequence* sequence, int64_t layer);
/* `blocks` becomes null if the layer's latest step saw every block. */
KVX_API kvx_status kvx_sequence_chosen_blocks(kvx_sequence* sequence, int64_t layer,
                                              kvx_tensor** blocks);
/* This needs sketches. `counts` becomes int64 [KV heads], or null before the layer's first step. */
KVX_API kvx_status kvx_sequence_tokens_read(kvx_sequence* sequence, int64_t layer,
                                            kvx_tensor** counts);

/* ---- Snapshots and prefixes ---- */

/* `tokens` is null, or has an id for every token. */
KVX_API kvx_status kvx_sequence_save(kvx_sequence* sequence, const char* path,
                                     const int64_t* tokens, int64_t count);
/* Also stores `entries` pairs of UTF-8 text. */
KVX_API kvx_status kvx_sequence_save_with_metadata(kvx_sequence* sequence, const char* path,
                                                   const int64_t* tokens, int64_t count,
                                                   const char* const* keys,
                                                   const char* const* values, int64_t entries);
KVX_API kvx_status kvx_cache_load(kvx_cache* cache, const char* path, kvx_sequence** sequence);
/* Gets the int64 ids that a snapshot was saved with, or null. `verify` checks all its bytes. */
KVX_API kvx_status kvx_snapshot_tokens(const char* path, bool verify, kvx_tensor** tokens);
/* Gets one value of a snapshot's metadata as uint8 with a 0 at its end, or null if it has none. */
KVX_API kvx_status kvx_snapshot_metadata(const char* path, const char* key, kvx_tensor** value);
/* `salt` is any bytes, or null. */
KVX_API kvx_status kvx_sequence_publish(kvx_sequence* sequence, const int64_t* tokens,
                                        int64_t count, const void* salt, int64_t salt_bytes);
KVX_API kvx_status kvx_cache_match(kvx_cache* cache, const int64_t* tokens, int64_t count,
                                   const void* salt, int64_t salt_bytes, kvx_sequence** sequence);

/* ---- Batches ----
 * Tensors are [batch, tokens, heads, dim] or, with `counts`, packed. Each list has `size` entries,
 * which must be one for each sequence. */

KVX_API kvx_status kvx_batch_create(kvx_cache* cache, kvx_sequence* const* sequences, int64_t size,
                                    kvx_batch** batch);
KVX_API kvx_status kvx_batch_free(kvx_batch* batch);
KVX_API kvx_status kvx_batch_append(kvx_batch* batch, int64_t layer, const DLTensor* k,
                                    const DLTensor* v, const int64_t* counts, int64_t size);
KVX_API kvx_status kvx_batch_attend(kvx_batch* batch, int64_t layer, const DLTensor* q,
                                    const DLTensor* out, const kvx_attend_options* options,
                                    const int64_t* counts, int64_t size);
KVX_API kvx_status kvx_batch_reorder(kvx_batch* batch, const int64_t* indices, int64_t size);
/* `indices` has counts[i] entries for each sequence in turn. */
KVX_API kvx_status kvx_batch_accept(kvx_batch* batch, const int64_t* drafted,
                                    const int64_t* indices, const int64_t* counts, int64_t size);
KVX_API kvx_status kvx_batch_keep(kvx_batch* batch, const int64_t* indices, const int64_t* counts,
                                  int64_t size);

/* ---- Plans, for CUDA graphs ---- */

typedef struct kvx_plan_options {
  size_t size;
  int64_t query_heads, max_tokens, queries;
} kvx_plan_options;

static inline kvx_plan_options kvx_plan_defaults(int64_t query_heads, int64_t max_tokens) {
  kvx_plan_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  options.query_heads = query_heads;
  options.max_tokens = max_tokens;
  options.queries = KVX_DEFAULT_PLAN_QUERIES_;
  return options;
}

/* It fails, and the message says why, if there can be no such plan. */
KVX_API kvx_status kvx_plan_workspace_bytes(kvx_batch* batch, const kvx_plan_options* options,
                                            int64_t* bytes);
/* `workspace` may be null. */
KVX_API kvx_status kvx_plan_create(kvx_batch* batch, const kvx_plan_options* options,
                                   const DLTensor* workspace, kvx_plan** plan);
KVX_API kvx_status kvx_plan_free(kvx_plan* plan);
KVX_API kvx_status kvx_plan_advance(kvx_plan* plan);
KVX_API kvx_status kvx_plan_run(kvx_plan* plan, int64_t layer, const DLTensor* q,
                                const DLTensor* out, const kvx_attend_options* options);

/* ---- Operations on the caller's own pools; see kvx/ops.h ---- */

typedef struct kvx_draft_options {
  size_t size;
  int64_t rewind;
  const DLTensor *rewinds, *slot_remap, *batch_slots, *block_table;
  int64_t head_major;
} kvx_draft_options;

static inline kvx_draft_options kvx_draft_defaults(void) {
  kvx_draft_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  return options;
}

typedef struct kvx_pool_options {
  size_t size;
  const DLTensor *key_scale, *value_scale;
  int64_t window, sink_tokens;           /* 0 for none */
  const char *key_format, *value_format; /* null to go by the pool's dtype */
  int64_t alibi_from_mask;               /* 1 if ALiBi's slopes multiply the mask, as in ggml */
  const char* precision;                 /* "exact" or "fast"; null for "exact" */
} kvx_pool_options;

static inline kvx_pool_options kvx_pool_defaults(void) {
  kvx_pool_options options;
  memset(&options, 0, sizeof options);
  options.size = sizeof options;
  return options;
}

KVX_API kvx_status kvx_ops_store(const DLTensor* k, const DLTensor* v, const DLTensor* k_pool,
                                 const DLTensor* v_pool, const DLTensor* slots);
/* Casts or quantizes floats to each pool's format or, if that is null, to its dtype. int8 needs a
 * scale and fp8 takes one; the others take null. Scales for each slot, of int8, are written too. */
KVX_API kvx_status kvx_ops_store_as(const DLTensor* k, const DLTensor* v, const DLTensor* k_pool,
                                    const DLTensor* v_pool, const DLTensor* slots,
                                    const char* key_format, const char* value_format,
                                    const DLTensor* key_scale, const DLTensor* value_scale);
KVX_API kvx_status kvx_ops_copy_slots(const DLTensor* pools, int64_t count, const DLTensor* dst,
                                      const DLTensor* src);
KVX_API kvx_status kvx_ops_accept_drafts(const DLTensor* pools, int64_t count,
                                         const DLTensor* offsets, const DLTensor* indices,
                                         const DLTensor* lengths, const kvx_draft_options* options);
KVX_API kvx_status kvx_ops_paged_attention(const DLTensor* q, const DLTensor* k_pool,
                                           const DLTensor* v_pool, const DLTensor* block_table,
                                           const DLTensor* lengths, const DLTensor* out,
                                           const kvx_attend_options* options,
                                           const kvx_pool_options* pools);
KVX_API kvx_status kvx_ops_merge_attention(const DLTensor* outs, const DLTensor* lses,
                                           int64_t count, kvx_tensor** out, kvx_tensor** lse);
KVX_API kvx_status kvx_ops_rotate(const DLTensor* x, kvx_tensor** rotated);

#ifdef __cplusplus
}
#endif

#endif
