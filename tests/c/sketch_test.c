/* Sparse attention by sketches. */
#include "check.h"

int main(void) {
  kvx_sparse_options sparse = kvx_sketch_defaults();
  sparse.threshold = 1000;
  sparse.pick_tokens = 5;
  kvx_cache_options options = one_layer("float32");
  options.sparse = &sparse;
  const Filled own = fill(options, 160);
  kvx_tensor* counts;
  OK(kvx_sequence_tokens_read(own.sequence, 0, &counts));
  CHECK(!counts);

  float out[ROW];
  OK(kvx_sequence_attend(own.sequence, 0, ROWS(QUERIES, 1), ROWS(out, 1), NULL));
  OK(kvx_sequence_tokens_read(own.sequence, 0, &counts));
  /* That is the first block, the last two and the picks. */
  CHECK(counts->dl_tensor.shape[0] == HEADS && *(int64_t*)data_of(counts) == 16 + 32 + 5);
  kvx_tensor_free(counts);

  kvx_attend_options attend = kvx_attend_defaults();
  attend.sparse = &sparse;
  sparse.threshold = 0;
  OK(kvx_sequence_attend(own.sequence, 0, ROWS(QUERIES, 1), ROWS(out, 1), &attend));
  CHECK(distance(out, 0, 160) < 1e-5);
  drop(own);

  /* An earlier library takes a field that it does not know only if that is 0. */
  sparse = kvx_sparse_defaults();
  CHECK(sparse.threshold == 0);
  sparse.threshold = 0.8;
  kvx_cache* cache;
  FAILS(KVX_ERROR_VALUE, "only KVX_ANCHOR_SKETCH", kvx_cache_create(&options, &cache));
  puts("ok");
  return 0;
}
