/* What caches, sequences and batches do. */
#include "check.h"

static kvx_stats stats_of(kvx_cache* cache) {
  kvx_stats stats = {.size = sizeof stats};
  OK(kvx_cache_stats(cache, &stats));
  return stats;
}

static void free_tensors(kvx_tensor** tensors, int count) {
  while (count > 0) kvx_tensor_free(tensors[--count]);
}

static void formats_and_options(void) {
  const char* const formats[] = {"float16", "bfloat16", "INT8", "fp8", "q8_0", "q4_0", "int4"};
  for (int i = 0; i < 7; ++i) {
    const Filled own = fill(one_layer(formats[i]), 200);
    CHECK(holds(own.sequence, 0, 200, 0.02) && !holds(own.sequence, 0, 100, 0.02));
    drop(own);
  }

  kvx_layer_options layers[] = {kvx_layer_defaults(HEADS, DIM), kvx_layer_defaults(1, 8)};
  layers[0].window = 10;
  layers[1].value_format = "int8";
  layers[1].value_scales = (float[]){0.5f};
  layers[1].value_scale_count = 1;
  kvx_cache_options options = kvx_cache_defaults(2, layers);
  options.layer_option_count = 2;
  options.format = "float32";
  const Filled own = fill(options, 50);
  CHECK(holds(own.sequence, 40, 50, 1e-5) && length_of(own.sequence) == 0);
  kvx_planes keys = {.size = sizeof keys}, values = keys;
  OK(kvx_cache_planes(own.cache, 1, &keys, &values));
  CHECK(!strcmp(keys.format, "float32") && !strcmp(values.format, "int8") && !values.scales);
  CHECK(*(float*)data_of(values.static_scales) == 0.5f && keys.codes->dl_tensor.shape[2] == 8);
  free_tensors((kvx_tensor*[]){keys.codes, values.codes, values.static_scales}, 3);

  /* With a scale of 0, the log-sum-exp counts the visible tokens. */
  float out[ROW], lse[HEADS];
  const bool mask[] = {true, false, false};
  kvx_attend_options attend = kvx_attend_defaults();
  attend.scale = &(double){0};
  attend.mask = TENSOR(kDLBool, 8, mask, 1, 3);
  attend.positions = LIST(47, 48, 49);
  attend.lse = FLOATS(lse, 1, HEADS);
  OK(kvx_sequence_attend(own.sequence, 0, ROWS(QUERIES, 1), ROWS(out, 1), &attend));
  CHECK(fabs(lse[1] - log(8)) < 1e-5);
  drop(own);
}

static void edits(void) {
  const Filled own = fill(one_layer("float32"), 40);
  kvx_sequence* fork;
  int64_t position;
  OK(kvx_sequence_fork(own.sequence, &fork));
  OK(kvx_sequence_accept(fork, 10, (int64_t[]){0, 1, 2}, 3));
  CHECK(holds(fork, 0, 33, 1e-5));
  OK(kvx_sequence_truncate(fork, 20));
  OK(kvx_sequence_keep(fork, (int64_t[]){7, 8, 9}, 3));
  OK(kvx_sequence_position(fork, &position));
  CHECK(holds(fork, 7, 10, 1e-5) && position == 20);
  OK(kvx_sequence_write(fork, 0, 0, ROWS(KEYS + 10 * ROW, 1), ROWS(VALUES + 10 * ROW, 1)));
  CHECK(holds(fork, 8, 11, 1e-5));

  kvx_tensor* made[9];
  OK(kvx_sequence_read_codes(own.sequence, 0, 37, KVX_ALL, made));
  OK(kvx_sequence_write_codes(
      fork, 0, 0, (const DLTensor*[]){&made[0]->dl_tensor, &made[1]->dl_tensor, NULL, NULL}));
  CHECK(holds(fork, 37, 40, 1e-5) && holds(own.sequence, 0, 40, 1e-5) && !made[2]);
  OK(kvx_sequence_read(own.sequence, 0, 5, 9, FLOAT32, false, made + 4, made + 5));
  OK(kvx_sequence_view(own.sequence, 0, made + 6, made + 7));
  OK(kvx_sequence_block_table(own.sequence, 0, made + 8));

  uint64_t before, after;
  OK(kvx_cache_generation(own.cache, &before));
  OK(kvx_cache_reserve(own.cache, 10000));
  OK(kvx_cache_generation(own.cache, &after));
  OK(kvx_cache_clear(own.cache));
  CHECK(after != before && length_of(fork) == 0);
  OK(kvx_sequence_free(fork));
  drop(own);
  /* Tensors outlive their cache. */
  CHECK(!memcmp(data_of(made[5]), VALUES + 5 * ROW, 4 * ROW * sizeof(float)));
  CHECK(!memcmp(data_of(made[6]), KEYS, 40 * ROW * sizeof(float)));
  CHECK(made[8]->dl_tensor.shape[0] == 3 && ((int32_t*)data_of(made[8]))[2] == 2);
  free_tensors(made, 9);
}

static void batches(void) {
  const Filled own = fill(one_layer("float32"), 20);
  kvx_sequence* pair[2] = {own.sequence};
  kvx_batch* batch;
  OK(kvx_sequence_fork(own.sequence, pair + 1));
  OK(kvx_batch_create(own.cache, pair, 2, &batch));
  OK(kvx_batch_append(batch, 0, ROWS(KEYS + 20 * ROW, 5), ROWS(VALUES + 20 * ROW, 5),
                      (int64_t[]){0, 5}, 2));
  OK(kvx_batch_reorder(batch, (int64_t[]){1, 0}, 2));
  float q[2][ROW], out[2][ROW];
  for (int i = 0; i < 2; ++i) memcpy(q[i], QUERIES, sizeof q[i]);
  OK(kvx_batch_attend(batch, 0, FLOATS(q, 2, 1, HEADS, DIM), FLOATS(out, 2, 1, HEADS, DIM), NULL,
                      NULL, 0));
  CHECK(distance(out[0], 0, 25) < 1e-5 && distance(out[1], 0, 20) < 1e-5);
  OK(kvx_batch_accept(batch, (int64_t[]){5, 3}, (int64_t[]){0, 1, 0}, (int64_t[]){2, 1}, 2));
  CHECK(holds(pair[0], 0, 22, 1e-5) && holds(pair[1], 0, 18, 1e-5));
  OK(kvx_batch_keep(batch, (int64_t[]){3, 5, 6}, (int64_t[]){1, 2}, 2));
  CHECK(holds(pair[0], 3, 4, 1e-5) && holds(pair[1], 5, 7, 1e-5));
  drop(own);
  OK(kvx_sequence_free(pair[1]));
  OK(kvx_batch_free(batch));
}

static void sparse_attention(void) {
  kvx_sparse_options sparse = kvx_sparse_defaults();
  sparse.init_tokens = sparse.pick_tokens = 0;
  sparse.local_tokens = 32;
  kvx_cache_options options = one_layer("float32");
  options.sparse = &sparse;
  const Filled own = fill(options, 160);
  kvx_tensor* made[5];
  CHECK(holds(own.sequence, 128, 160, 1e-5));
  OK(kvx_sequence_chosen_blocks(own.sequence, 0, made));
  CHECK(made[0]->dl_tensor.shape[1] == 2);

  float out[ROW];
  kvx_attend_options attend = kvx_attend_defaults();
  attend.sparse = &sparse;
  sparse.local_tokens = 64;
  OK(kvx_sequence_attend(own.sequence, 0, ROWS(QUERIES, 1), ROWS(out, 1), &attend));
  CHECK(distance(out, 96, 160) < 1e-5);
  sparse.anchor = KVX_ANCHOR_MEAN;
  FAILS(KVX_ERROR_VALUE, "another anchor",
        kvx_sequence_attend(own.sequence, 0, ROWS(QUERIES, 1), ROWS(out, 1), &attend));
  attend.sparse = NULL;
  attend.dense = attend.importance = 1;
  OK(kvx_sequence_attend(own.sequence, 0, ROWS(QUERIES, 1), ROWS(out, 1), &attend));
  CHECK(distance(out, 0, 160) < 1e-5);

  OK(kvx_sequence_read_importance(own.sequence, 0, 0, KVX_ALL, made + 1));
  OK(kvx_sequence_clear_importance(own.sequence, KVX_ALL));
  OK(kvx_sequence_write_importance(own.sequence, 0, 0, &made[1]->dl_tensor));
  OK(kvx_sequence_add_importance(own.sequence, 0, 0, &made[1]->dl_tensor));
  OK(kvx_sequence_read_importance(own.sequence, 0, 0, KVX_ALL, made + 2));
  double total = 0;
  for (int i = 0; i < 160 * HEADS; ++i) total += ((float*)data_of(made[2]))[i];
  CHECK(fabs(total - 2 * HEADS) < 1e-4);

  OK(kvx_sequence_rebuild_anchors(own.sequence, KVX_ALL));
  OK(kvx_sequence_read_anchors(own.sequence, 0, 0, 1, made + 3));
  OK(kvx_sequence_write_anchors(own.sequence, 0, 1, &made[3]->dl_tensor));
  OK(kvx_sequence_read_anchors(own.sequence, 0, 1, 2, made + 4));
  CHECK(!memcmp(data_of(made[3]), data_of(made[4]), 2 * ROW * sizeof(float)));
  free_tensors(made, 5);
  drop(own);
}

static void disk_and_prefixes(const char* folder) {
  char path[100];
  int64_t tokens[100], released;
  snprintf(path, sizeof path, "%s/snapshot", folder);
  for (int i = 0; i < 100; ++i) tokens[i] = 7 * i;
  kvx_cache_options options = one_layer("float32");
  options.spill_dir = folder;
  options.memory_limit = 1 << 20;
  const Filled own = fill(options, 100);

  kvx_sequence *loaded, *matched;
  kvx_tensor* ids;
  OK(kvx_sequence_save(own.sequence, path, tokens, 100));
  OK(kvx_snapshot_tokens(path, true, &ids));
  OK(kvx_cache_load(own.cache, path, &loaded));
  CHECK(holds(loaded, 0, 100, 1e-5) && !memcmp(data_of(ids), tokens, sizeof tokens));
  kvx_tensor_free(ids);
  CHECK(remove(path) == 0);
  FAILS(KVX_ERROR_SNAPSHOT, path, kvx_cache_load(own.cache, path, &matched));

  OK(kvx_sequence_publish(loaded, tokens, 100, "a\0b", 3));
  OK(kvx_sequence_free(loaded));
  OK(kvx_cache_match(own.cache, tokens, 70, "a\0b", 3, &matched));
  CHECK(length_of(matched) >= 64 && holds(matched, 0, (int)length_of(matched), 1e-5));
  OK(kvx_sequence_free(matched));
  OK(kvx_cache_match(own.cache, tokens, 70, "a\0c", 3, &matched));
  CHECK(length_of(matched) == 0 && stats_of(own.cache).prefix_blocks > 0);
  OK(kvx_sequence_free(matched));

  OK(kvx_cache_release_memory(own.cache, false, &released));
  CHECK(released >= 96 * ROW * 8 && stats_of(own.cache).prefix_blocks == 0);
  OK(kvx_cache_release_memory(own.cache, true, NULL));
  CHECK(stats_of(own.cache).resident_bytes == 0 && holds(own.sequence, 0, 100, 1e-5));
  drop(own);
}

void test_sequences(const char* folder) {
  formats_and_options();
  edits();
  batches();
  sparse_attention();
  disk_and_prefixes(folder);
}
