/* What a runtime with its own cache needs: its formats, its kind of ALiBi, and its threads. */
#include <pthread.h>

#include "check.h"

enum { CELLS = 2048, WIDTH = 32, Q8_0_BYTES = 34 };

static float keys[CELLS * WIDTH], values[CELLS * WIDTH], queries[8 * WIDTH];
static uint16_t key_pool[CELLS * Q8_0_BYTES / 2], value_pool[CELLS * WIDTH];

#define KEY_POOL TENSOR(kDLUInt, 8, key_pool, 1, CELLS, 1, Q8_0_BYTES)
#define VALUE_POOL TENSOR(kDLFloat, 16, value_pool, 1, CELLS, 1, WIDTH)

/* All keys are equal, and only the last token has values, so the result is that token's weight. */
static void fill_pools(void) {
  static int64_t slots[CELLS];
  for (int i = 0; i < CELLS; ++i) slots[i] = i;
  for (int i = 0; i < CELLS * WIDTH; ++i) keys[i] = 0.5f;
  for (int i = 1; i <= WIDTH; ++i) values[CELLS * WIDTH - i] = 1;
  const DLTensor* const k = FLOATS(keys, CELLS, 1, WIDTH);
  const DLTensor* const v = FLOATS(values, CELLS, 1, WIDTH);
  const DLTensor* const all = TENSOR(kDLInt, 64, slots, CELLS);
  FAILS(KVX_ERROR_VALUE, "q9",
        kvx_ops_store_as(k, v, KEY_POOL, VALUE_POOL, all, "q9", NULL, NULL, NULL));
  OK(kvx_ops_store_as(k, v, KEY_POOL, VALUE_POOL, all, "q8_0", "f16", NULL, NULL));
}

/* Returns the last token's weight in the first of 8 heads, whose slope is 1/2. */
static float last_weight(const DLTensor* mask, double alibi, int64_t from_mask, kvx_status wanted) {
  float out[8 * WIDTH] = {0};
  kvx_attend_options options = kvx_attend_defaults();
  options.mask = mask;
  options.alibi = alibi;
  kvx_pool_options pools = kvx_pool_defaults();
  pools.key_format = "q8_0";
  pools.alibi_from_mask = from_mask;
  const DLTensor* const table = TENSOR(kDLInt, 32, ((int32_t[]){0}), 1, 1);
  CHECK(kvx_ops_paged_attention(FLOATS(queries, 1, 1, 8, WIDTH), KEY_POOL, VALUE_POOL, table,
                                LIST(CELLS), FLOATS(out, 1, 1, 8, WIDTH), &options,
                                &pools) == wanted);
  return out[0];
}

static void test_alibi(void) {
  CHECK(fabs(last_weight(NULL, 0, 0, KVX_OK) * CELLS - 1) < 1e-5);
  CHECK(fabs(last_weight(NULL, 8, 0, KVX_OK) - (1 - exp(-0.5))) < 1e-5);
  static float distances[CELLS];
  for (int i = 0; i < CELLS; ++i) distances[i] = -3.0f * (CELLS - 1 - i);
  const DLTensor* const mask = FLOATS(distances, 1, 1, 1, CELLS);
  CHECK(fabs(last_weight(mask, 8, 1, KVX_OK) - (1 - exp(-1.5))) < 1e-5);
  last_weight(NULL, 8, 1, KVX_ERROR_VALUE);
}

static void test_precision(void) {
  float out[8 * WIDTH] = {0};
  kvx_pool_options pools = kvx_pool_defaults();
  pools.key_format = "q8_0";
  const DLTensor* const q = FLOATS(queries, 1, 1, 8, WIDTH);
  const DLTensor* const table = TENSOR(kDLInt, 32, ((int32_t[]){0}), 1, 1);
  const DLTensor* const result = FLOATS(out, 1, 1, 8, WIDTH);
  pools.precision = "rough";
  FAILS(KVX_ERROR_VALUE, "rough",
        kvx_ops_paged_attention(q, KEY_POOL, VALUE_POOL, table, LIST(CELLS), result, NULL, &pools));
  pools.precision = "fast";
  OK(kvx_ops_paged_attention(q, KEY_POOL, VALUE_POOL, table, LIST(CELLS), result, NULL, &pools));
  CHECK(fabs(out[0] * CELLS - 1) < 1e-3);
}

static void test_kv4(void) {
  kvx_cache_options options = one_layer("kv4");
  const char* const precisions[] = {NULL, "exact", "FAST"};
  for (int i = 0; i < 3; ++i) {
    options.precision = precisions[i];
    const Filled own = fill(options, 200);
    CHECK(holds(own.sequence, 0, 200, 0.02) && !holds(own.sequence, 0, 100, 0.02));
    drop(own);
  }
  kvx_cache* refused = NULL;
  options.precision = "rough";
  FAILS(KVX_ERROR_VALUE, "rough", kvx_cache_create(&options, &refused));
}

static void in_turn(void* context, size_t count, void (*task)(void*, size_t), void* argument) {
  *(size_t*)context = count;
  for (size_t i = 0; i < count; ++i) task(argument, i);
}

static void* attend_once(void* unused) {
  CHECK(fabs(last_weight(NULL, 0, 0, KVX_OK) * CELLS - 1) < 1e-5);
  return unused;
}

static void test_lent_threads(void) {
  size_t asked = 0;
  OK(kvx_set_num_threads(1));
  OK(kvx_lend_threads(in_turn, &asked, 5));
  pthread_t other;
  CHECK(!pthread_create(&other, NULL, attend_once, NULL) && !pthread_join(other, NULL));
  CHECK(asked == 0);
  attend_once(NULL);
  CHECK(asked == 5);

  FAILS(KVX_ERROR_VALUE, "count is 0", kvx_lend_threads(in_turn, &asked, 0));
  FAILS(KVX_ERROR_VALUE, "function is null", kvx_lend_threads(NULL, NULL, 2));
  asked = 0;
  OK(kvx_lend_threads(NULL, NULL, 0));
  attend_once(NULL);
  CHECK(asked == 0);
}

static void test_quantizing_store(void) {
  float row[2] = {1, -4}, scale = 0.5f, own_scale = 0;
  int8_t codes[2], own_codes[2];
  int64_t slot = 0;
  OK(kvx_ops_store_as(FLOATS(row, 1, 1, 2), FLOATS(row, 1, 1, 2), TENSOR(kDLInt, 8, codes, 1, 1, 2),
                      TENSOR(kDLInt, 8, own_codes, 1, 1, 2), TENSOR(kDLInt, 64, &slot, 1), NULL,
                      NULL, FLOATS(&scale, 1), FLOATS(&own_scale, 1, 1)));
  CHECK(codes[0] == 2 && codes[1] == -8 && own_codes[1] == -127);
  CHECK(fabs(own_scale - 4.0 / 127) < 1e-8);
}

static void test_room(void) {
  const int64_t block_bytes = 16 * 2 * ROW * 2;
  kvx_cache_options options = one_layer("float16");
  options.memory_limit = 3 * block_bytes;
  const Filled own = fill(options, 5);
  kvx_stats stats = {.size = sizeof stats};
  OK(kvx_cache_stats(own.cache, &stats));
  CHECK(stats.available_tokens == 32);
  FAILS(KVX_ERROR_CACHE_FULL, "memory_limit", kvx_cache_reserve(own.cache, 33));
  CHECK(kvx_last_needed_bytes() == 3 * block_bytes &&
        kvx_last_available_bytes() == 2 * block_bytes);
  FAILS(KVX_ERROR_VALUE, "tokens", kvx_cache_reserve(own.cache, -1));
  CHECK(kvx_last_needed_bytes() == -1 && kvx_last_available_bytes() == -1);
  drop(own);
}

int main(void) {
  test_quantizing_store();
  test_room();
  fill_pools();
  test_alibi();
  test_precision();
  test_kv4();
  test_lent_threads();
  puts("ok");
  return 0;
}
