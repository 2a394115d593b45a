/* Null, freed and mismatched arguments are errors that change nothing. */
#include "check.h"

#define REFUSED(words, call) FAILS(KVX_ERROR_VALUE, words, call)

static void bad_handle(void* bad, const char* words) {
  const DLTensor* const x = ROWS(KEYS, 1);
  const DLTensor* const codes[4] = {x, x};
  const kvx_plan_options plan = kvx_plan_defaults(HEADS, 10);
  kvx_planes planes = {.size = sizeof planes};
  kvx_stats stats = {.size = sizeof stats};
  kvx_tensor* made[4];
  kvx_sequence* sequence;
  int64_t n = 0;
#define BAD(call) REFUSED(words, call)
  BAD(kvx_cache_reserve(bad, 1));
  BAD(kvx_cache_clear(bad));
  BAD(kvx_cache_release_memory(bad, false, NULL));
  BAD(kvx_cache_stats(bad, &stats));
  BAD(kvx_cache_planes(bad, 0, &planes, &planes));
  BAD(kvx_cache_generation(bad, &(uint64_t){0}));
  BAD(kvx_cache_load(bad, "x", &sequence));
  BAD(kvx_cache_match(bad, &n, 1, NULL, 0, &sequence));
  BAD(kvx_sequence_create(bad, &sequence));
  BAD(kvx_sequence_fork(bad, &sequence));
  BAD(kvx_sequence_length(bad, 0, &n));
  BAD(kvx_sequence_position(bad, &n));
  BAD(kvx_sequence_append(bad, 0, x, x));
  BAD(kvx_sequence_attend(bad, 0, x, x, NULL));
  BAD(kvx_sequence_truncate(bad, 0));
  BAD(kvx_sequence_accept(bad, 0, NULL, 0));
  BAD(kvx_sequence_keep(bad, NULL, 0));
  BAD(kvx_sequence_read(bad, 0, 0, 0, FLOAT32, false, made, made + 1));
  BAD(kvx_sequence_write(bad, 0, 0, x, x));
  BAD(kvx_sequence_read_codes(bad, 0, 0, 0, made));
  BAD(kvx_sequence_write_codes(bad, 0, 0, codes));
  BAD(kvx_sequence_view(bad, 0, made, made + 1));
  BAD(kvx_sequence_block_table(bad, 0, made));
  BAD(kvx_sequence_read_importance(bad, 0, 0, 0, made));
  BAD(kvx_sequence_write_importance(bad, 0, 0, x));
  BAD(kvx_sequence_add_importance(bad, 0, 0, x));
  BAD(kvx_sequence_clear_importance(bad, 0));
  BAD(kvx_sequence_read_anchors(bad, 0, 0, 0, made));
  BAD(kvx_sequence_write_anchors(bad, 0, 0, x));
  BAD(kvx_sequence_rebuild_anchors(bad, 0));
  BAD(kvx_sequence_chosen_blocks(bad, 0, made));
  BAD(kvx_sequence_save(bad, "x", NULL, 0));
  BAD(kvx_sequence_publish(bad, NULL, 0, NULL, 0));
  BAD(kvx_batch_create(bad, NULL, 0, &(kvx_batch*){NULL}));
  BAD(kvx_batch_append(bad, 0, x, x, NULL, 0));
  BAD(kvx_batch_attend(bad, 0, x, x, NULL, NULL, 0));
  BAD(kvx_batch_reorder(bad, NULL, 0));
  BAD(kvx_batch_accept(bad, NULL, NULL, NULL, 0));
  BAD(kvx_batch_keep(bad, NULL, NULL, 0));
  BAD(kvx_plan_workspace_bytes(bad, &plan, &n));
  BAD(kvx_plan_create(bad, &plan, NULL, &(kvx_plan*){NULL}));
  BAD(kvx_plan_advance(bad));
  BAD(kvx_plan_run(bad, 0, x, x, NULL));
  CHECK(!sequence && !made[0]);
  const kvx_status freeing = bad ? KVX_ERROR_VALUE : KVX_OK;
  CHECK(kvx_cache_free(bad) == freeing && kvx_sequence_free(bad) == freeing);
  CHECK(kvx_batch_free(bad) == freeing && kvx_plan_free(bad) == freeing);
}

static void bad_options(void) {
  kvx_cache* cache;
  kvx_cache_options options;
#define WITH(change, status, words) \
  options = one_layer("int8");      \
  options.change;                   \
  FAILS(status, words, kvx_cache_create(&options, &cache))
  WITH(size = 8, KVX_ERROR_VALUE, "the size field of options is 8");
  WITH(layers = -1, KVX_ERROR_VALUE, "layers is -1");
  WITH(layer_options = NULL, KVX_ERROR_VALUE, "layer_options is null");
  WITH(layer_option_count = 2, KVX_ERROR_VALUE, "layer_option_count is 2");
  WITH(format = NULL, KVX_ERROR_VALUE, "format is null");
  WITH(format = "int9", KVX_ERROR_VALUE, "int9");
  WITH(memory_limit = -2, KVX_ERROR_VALUE, "memory_limit is -2");
  WITH(exact_last = 5, KVX_ERROR_VALUE, "exact");
  WITH(device = "cuda:99", KVX_ERROR_DEVICE, "cuda");
  WITH(metal_queue = &options, KVX_ERROR_VALUE, "metal_queue");
  REFUSED("options is null", kvx_cache_create(NULL, &cache));
  REFUSED("result is null", kvx_cache_create(&options, NULL));

  /* A program built with a later header works until it sets a field that this library lacks. */
  struct {
    kvx_cache_options known;
    int64_t added[32]; /* more than the library's own version has */
  } later = {one_layer("int8"), {[31] = 1}};
  later.known.size = sizeof later;
  REFUSED("does not know", kvx_cache_create(&later.known, &cache));
  later.added[31] = 0;
  OK(kvx_cache_create(&later.known, &cache));
  struct {
    kvx_stats known;
    int64_t added[32];
  } stats = {{.size = sizeof stats}, {[31] = 1}};
  OK(kvx_cache_stats(cache, &stats.known));
  CHECK(stats.added[31] == 0);
  OK(kvx_cache_free(cache));
}

static void bad_arguments(void) {
  kvx_cache_options options = one_layer("float32");
  options.memory_limit = 16 * ROW * 8;
  const Filled own = fill(options, 10), other = fill(options, 1);
  kvx_sequence* const sequence = own.sequence;
  const DLTensor* const x = ROWS(KEYS, 1);
  DLTensor changed;
#define APPEND(change, status, words) \
  changed = *x;                       \
  changed.change;                     \
  FAILS(status, words, kvx_sequence_append(sequence, 0, x, &changed))
  APPEND(data = NULL, KVX_ERROR_VALUE, "no data");
  APPEND(shape = NULL, KVX_ERROR_VALUE, "shape of v is null");
  APPEND(ndim = -1, KVX_ERROR_VALUE, "-1");
  APPEND(ndim = 2, KVX_ERROR_VALUE, "v has shape");
  APPEND(shape = ((int64_t[]){-1, HEADS, DIM}), KVX_ERROR_VALUE, "-1");
  APPEND(dtype.code = kDLInt, KVX_ERROR_TYPE, "int32");
  APPEND(dtype.lanes = 4, KVX_ERROR_TYPE, "4 x float32");
  APPEND(device.device_type = kDLCUDA, KVX_ERROR_DEVICE, "cuda");
  REFUSED("k is null", kvx_sequence_append(sequence, 0, NULL, x));
  REFUSED("out is null", kvx_sequence_attend(sequence, 0, x, NULL, NULL));
  REFUSED("indices is null", kvx_sequence_keep(sequence, NULL, 2));
  REFUSED("-2 entries", kvx_sequence_keep(sequence, &(int64_t){0}, -2));
  REFUSED("path is null", kvx_sequence_save(sequence, NULL, NULL, 0));
  REFUSED("length is null", kvx_sequence_length(sequence, 0, NULL));
  REFUSED("size field of stats is 0", kvx_cache_stats(own.cache, &(kvx_stats){0}));
  REFUSED("pools is null", kvx_ops_copy_slots(NULL, 1, x, x));
  REFUSED("is a cache, but must be a sequence", kvx_sequence_free((kvx_sequence*)own.cache));
  REFUSED("another cache", kvx_batch_create(own.cache, &other.sequence, 1, &(kvx_batch*){NULL}));
  FAILS(KVX_ERROR_INDEX, "layer is 1", kvx_sequence_append(sequence, 1, x, x));
  FAILS(KVX_ERROR_CACHE_FULL, "memory_limit",
        kvx_sequence_append(sequence, 0, ROWS(KEYS, 7), ROWS(KEYS, 7)));
  CHECK(holds(sequence, 0, 10, 1e-5));
  drop(own);
  drop(other);
  bad_handle(own.cache, "was freed");
  bad_handle(own.sequence, "was freed");
}

void test_misuse(void) {
  bad_handle(NULL, "is null");
  bad_handle(KEYS, "no handle");
  bad_options();
  bad_arguments();
  OK(kvx_check_device("cpu"));
  REFUSED("device is null", kvx_check_device(NULL));
  FAILS(KVX_ERROR_DEVICE, "cuda", kvx_set_cuda_stream(NULL, 99));
  CHECK(kvx_set_cuda_stream(NULL, -1) != KVX_OK && kvx_cuda_synchronize(-1) != KVX_OK);
}
