/* The library stays within structs of the first release's sizes, and refuses sizes that no version
 * can have. Each struct ends where an unreadable page begins, so going past it is a crash. */
#define _DEFAULT_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "../check.h"

#ifdef KVX_DEFAULTS_H_
#error "This file must be compiled with the first release's header."
#endif

static void* copy_before_guard_page(const void* contents, size_t size) {
  const size_t page = sysconf(_SC_PAGESIZE);
  char* const pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  CHECK(pages != MAP_FAILED);
  CHECK(mprotect(pages + page, page, PROT_NONE) == 0);
  return memcpy(pages + page - size, contents, size);
}

#define GUARDED(type, value) ((type*)copy_before_guard_page((type[]){value}, sizeof(type)))

/* `call` must refuse the struct at `pointer` if it lacks its last field, or ends within a field. */
#define REFUSES_BAD_SIZES(pointer, call)                                              \
  do {                                                                                \
    const size_t right = sizeof *(pointer);                                           \
    const size_t wrong[] = {0, right - 8, right - 4, right + 4, right + 12, 1 << 20}; \
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; ++i) {                       \
      (pointer)->size = wrong[i];                                                     \
      FAILS(KVX_ERROR_VALUE, "the size field of", call);                              \
    }                                                                                 \
    (pointer)->size = right;                                                          \
  } while (0)

static void cache_options(void) {
  kvx_layer_options three[3];
  for (int layer = 0; layer < 3; ++layer) three[layer] = kvx_layer_defaults(layer + 1, DIM);
  kvx_layer_options* const layers = copy_before_guard_page(three, sizeof three);
  kvx_sparse_options* const sparse = GUARDED(kvx_sparse_options, kvx_sparse_defaults());
  kvx_cache_options* const options = GUARDED(kvx_cache_options, kvx_cache_defaults(3, layers));
  options->layer_option_count = 3;
  options->sparse = sparse;

  kvx_cache* cache;
  REFUSES_BAD_SIZES(options, kvx_cache_create(options, &cache));
  REFUSES_BAD_SIZES(sparse, kvx_cache_create(options, &cache));
  REFUSES_BAD_SIZES(layers, kvx_cache_create(options, &cache));
  layers[2].size += 8;
  FAILS(KVX_ERROR_VALUE, "in entry 2", kvx_cache_create(options, &cache));
  layers[2].size -= 8;
  OK(kvx_cache_create(options, &cache));

  /* Each layer has its own count of heads only if the array was read with the caller's stride. */
  kvx_planes* const keys = GUARDED(kvx_planes, {.size = sizeof(kvx_planes)});
  kvx_planes* const values = GUARDED(kvx_planes, {.size = sizeof(kvx_planes)});
  REFUSES_BAD_SIZES(keys, kvx_cache_planes(cache, 0, keys, values));
  REFUSES_BAD_SIZES(values, kvx_cache_planes(cache, 0, keys, values));
  for (int layer = 0; layer < 3; ++layer) {
    OK(kvx_cache_planes(cache, layer, keys, values));
    CHECK(keys->size == sizeof *keys);
    CHECK(keys->codes->dl_tensor.shape[1] == layer + 1);
    kvx_tensor_free(keys->codes);
    kvx_tensor_free(values->codes);
  }
  OK(kvx_cache_free(cache));
}

static void calls_on_a_cache(void) {
  const Filled filled = fill(one_layer("float32"), 20);

  kvx_stats* const stats = GUARDED(kvx_stats, {.size = sizeof(kvx_stats)});
  REFUSES_BAD_SIZES(stats, kvx_cache_stats(filled.cache, stats));
  stats->prefix_hit_tokens = -1;
  OK(kvx_cache_stats(filled.cache, stats));
  CHECK(stats->size == sizeof *stats);
  CHECK(stats->used_blocks == 2 && stats->prefix_hit_tokens == 0);

  float out[ROW];
  const DLTensor* const q = ROWS(QUERIES, 1);
  kvx_attend_options* const attend = GUARDED(kvx_attend_options, kvx_attend_defaults());
  REFUSES_BAD_SIZES(attend, kvx_sequence_attend(filled.sequence, 0, q, ROWS(out, 1), attend));
  OK(kvx_sequence_attend(filled.sequence, 0, q, ROWS(out, 1), attend));
  CHECK(distance(out, 0, 20) < 1e-5);

  /* The CPU has no plans, but kvx says so only after it has read the options. */
  kvx_batch* batch;
  int64_t bytes;
  kvx_plan_options* const plan = GUARDED(kvx_plan_options, kvx_plan_defaults(HEADS, 100));
  OK(kvx_batch_create(filled.cache, &filled.sequence, 1, &batch));
  REFUSES_BAD_SIZES(plan, kvx_plan_workspace_bytes(batch, plan, &bytes));
  FAILS(KVX_ERROR_VALUE, "for CUDA graphs", kvx_plan_workspace_bytes(batch, plan, &bytes));
  OK(kvx_batch_free(batch));
  drop(filled);
}

static void operations(void) {
  float tokens[] = {10, 11, 12, 13};
  const DLTensor* const pool = FLOATS(tokens, 1, 4, 1, 1);
  kvx_draft_options* const drafts = GUARDED(kvx_draft_options, kvx_draft_defaults());
  drafts->rewind = 2;
  REFUSES_BAD_SIZES(drafts, kvx_ops_accept_drafts(pool, 1, LIST(0, 1), LIST(1), LIST(4), drafts));
  OK(kvx_ops_accept_drafts(pool, 1, LIST(0, 1), LIST(1), LIST(4), drafts));
  CHECK(tokens[2] == 13);

  float out[ROW];
  const DLTensor* const result = FLOATS(out, 1, 1, HEADS, DIM);
  const DLTensor* const q = FLOATS(QUERIES, 1, 1, HEADS, DIM);
  const DLTensor* const k = FLOATS(KEYS, 1, 8, HEADS, DIM);
  const DLTensor* const v = FLOATS(VALUES, 1, 8, HEADS, DIM);
  const DLTensor* const table = TENSOR(kDLInt, 32, ((int32_t[]){0}), 1, 1);
  kvx_pool_options* const pools = GUARDED(kvx_pool_options, kvx_pool_defaults());
  pools->window = 3;
  REFUSES_BAD_SIZES(pools, kvx_ops_paged_attention(q, k, v, table, LIST(8), result, NULL, pools));
  OK(kvx_ops_paged_attention(q, k, v, table, LIST(8), result, NULL, pools));
  CHECK(distance(out, 5, 8) < 1e-5);
}

int main(void) {
  cache_options();
  calls_on_a_cache();
  operations();
  puts("ok");
  return 0;
}
