/* What a long conversation needs: shifted sinks, and metadata in its snapshot. */
#define _POSIX_C_SOURCE 200809L
#include <unistd.h>

#include "check.h"

/* Each pair makes a quarter turn a position, so two positions of shift negate the sink's key. */
static void test_shift(void) {
  double frequencies[DIM / 2];
  for (int i = 0; i < DIM / 2; ++i) frequencies[i] = acos(0);
  kvx_layer_options layer = kvx_layer_defaults(HEADS, DIM);
  layer.window = 5;
  layer.rope_frequencies = frequencies;
  layer.rope_frequency_count = DIM / 2;
  kvx_cache_options options = kvx_cache_defaults(1, &layer);
  options.format = "float32";
  options.sink_tokens = 1;
  kvx_cache* cache;
  FAILS(KVX_ERROR_VALUE, "but shift is 0", kvx_cache_create(&options, &cache));

  layer.shift = KVX_SHIFT_INTERLEAVED;
  const Filled own = fill(options, 0);
  float negated[ROW];
  for (int i = 0; i < ROW; ++i) negated[i] = -KEYS[2 * ROW + i];
  OK(kvx_sequence_append(own.sequence, 0, ROWS(negated, 1), ROWS(VALUES + 2 * ROW, 1)));
  OK(kvx_sequence_append(own.sequence, 0, ROWS(KEYS + ROW, 7), ROWS(VALUES + ROW, 7)));
  CHECK(holds(own.sequence, 2, 8, 1e-5));
  drop(own);
}

static void test_metadata(void) {
  char path[] = "/tmp/kvx-c-XXXXXX";
  CHECK(close(mkstemp(path)) == 0);
  const Filled own = fill(one_layer("float16"), 5);
  const char *keys[] = {"user", "user"}, *values[] = {"alice", "bob"};
  FAILS(KVX_ERROR_VALUE, "repeats a key",
        kvx_sequence_save_with_metadata(own.sequence, path, NULL, 0, keys, values, 2));
  OK(kvx_sequence_save_with_metadata(own.sequence, path, NULL, 0, keys, values, 1));
  kvx_tensor* value;
  OK(kvx_snapshot_metadata(path, "user", &value));
  CHECK(!strcmp(data_of(value), "alice"));
  kvx_tensor_free(value);
  OK(kvx_snapshot_metadata(path, "absent", &value));
  CHECK(!value && remove(path) == 0);
  drop(own);
}

int main(void) {
  test_shift();
  test_metadata();
  puts("ok");
  return 0;
}
