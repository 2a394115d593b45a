// Random edits, queued calls and engine operations, for the sanitizers to watch. Each token holds
// its own number, and all keys are equal, so the right results follow from lists of numbers.
#include <numeric>

#include "check.h"
#include "kvx/ops.h"
#include "kvx/queue.h"
#include "kvx/threads.h"
#include "model.h"

namespace {

constexpr int kDim = 32, kWindow = 9, kSinks = 3, kRollback = 6;

struct Twin {
  kvx::Sequence sequence;
  std::vector<float> tokens;
};

void decode(Twin& twin, kvx::Queue& queue, int count, float first) {
  std::vector<float> zeros(count * kDim), values(count * kDim);
  for (int i = 0; i < count * kDim; ++i) values[i] = first + i / kDim;
  for (int i = 0; i < count; ++i) twin.tokens.push_back(first + i);
  const kvx::Tensor k(zeros.data(), kvx::kFloat32, {count, 1, kDim}),
      v(values.data(), kvx::kFloat32, {count, 1, kDim});
  const kvx::Tensor outs[] = {queue.attend(twin.sequence, 0, k, {.k = &k, .v = &v}).out,
                              twin.sequence.attend(1, k, {.k = &k, .v = &v}).out};
  queue.sync();
  for (int layer = 0; layer < 2; ++layer) {
    for (int query = 0; query < count; ++query) {
      const int own = std::ssize(twin.tokens) - count + query;
      double sum = 0, seen = 0;
      for (int t = 0; t <= own; ++t) {
        if (layer == 1 || t < kSinks || own - t < kWindow) sum += twin.tokens[t], ++seen;
      }
      const float got = reinterpret_cast<float*>(outs[layer].bytes())[query * kDim];
      CHECK(std::abs(got - sum / seen) < 1e-5 * (1 + sum / seen), "layer ", layer, " token ", own);
    }
  }
}

}  // namespace

TEST(random_edits_agree_with_lists) {
  const kvx::Encoding plain{kDim, kvx::Format::kFloat32};
  for (const int block_size : {1, 4, 16}) {
    kvx::Cache cache({.layers = {{1, plain, plain, kWindow}, {1, plain, plain}},
                      .block_size = block_size,
                      .sink_tokens = kSinks,
                      .max_rollback = kRollback});
    std::vector<Twin> twins{{cache.sequence(), {}}, {cache.sequence(), {}}, {cache.sequence(), {}}};
    kvx::Queue queue;
    std::mt19937 random(block_size);
    for (int turn = 0; turn < 150; ++turn) {
      Twin& twin = twins[random() % 3];
      const int count = 1 + random() % 20, edit = random() % 8;
      decode(twin, queue, count, 20.0f * turn);
      const int length = std::ssize(twin.tokens), drafted = std::min(count, kRollback);
      const int base = edit == 0 ? 0 : length - drafted;
      std::vector<int64_t> indices;
      std::vector<float> left(twin.tokens.begin(), twin.tokens.begin() + base);
      for (int t = base; t < length; ++t) {
        if ((t >= kSinks && t < length - kWindow) || random() % 3 == 0) continue;
        indices.push_back(t - base);
        left.push_back(twin.tokens[t]);
      }
      if (edit < 4) {
        edit == 0 ? twin.sequence.keep(indices) : twin.sequence.accept(drafted, indices);
        twin.tokens = left;
      } else if (edit == 4) {
        twin.sequence.truncate(base);
        twin.tokens.resize(base);
      } else if (edit == 5) {
        twins[random() % 3] = Twin{twin.sequence.fork(), twin.tokens};
      }
    }
  }
}

TEST(engine_operations_on_pools_of_exact_size) {
  constexpr int kBlocks = 150, kSlots = 4 * kBlocks, kWidth = 100;
  kvx::set_num_threads(2);
  test::Floats rows(kSlots, 1, kWidth, 1), k_pool(kSlots, 1, kWidth, 2),
      v_pool(kSlots, 1, kWidth, 3);
  std::vector<int32_t> forward(kSlots);
  std::iota(forward.begin(), forward.end(), 0);
  std::vector<int32_t> backward(forward.rbegin(), forward.rend());
  const kvx::Tensor up(forward.data(), kvx::kInt32, {kSlots}),
      down(backward.data(), kvx::kInt32, {kSlots});
  const kvx::Tensor flat[] = {k_pool.tensor(), v_pool.tensor()};
  kvx::ops::store(rows.tensor(), rows.tensor(), flat[0], flat[1], down);
  kvx::ops::copy_slots(flat, up, down);
  CHECK(k_pool.values == rows.values && v_pool.values == rows.values);

  const kvx::Tensor paged[] = {{k_pool.values.data(), kvx::kFloat32, {kBlocks, 4, 1, kWidth}},
                               {v_pool.values.data(), kvx::kFloat32, {kBlocks, 4, 1, kWidth}}};
  int32_t offsets[] = {0, 1}, chosen[] = {4}, length[] = {kSlots};
  const kvx::Tensor table(forward.data(), kvx::kInt32, {1, kBlocks}),
      lengths(length, kvx::kInt32, {1});
  kvx::ops::accept_drafts(paged, {offsets, kvx::kInt32, {2}}, {chosen, kvx::kInt32, {1}}, lengths,
                          {.rewind = 5, .block_table = &table});
  CHECK(v_pool.row(kSlots - 5, 0)[7] == rows.row(kSlots - 1, 0)[7]);

  // With a sharp enough softmax, a token's key finds its own value.
  const kvx::Tensor q(rows.row(17, 0), kvx::kFloat32, {1, 1, 1, kWidth});
  const kvx::Attention found = kvx::ops::paged_attention(q, paged[0], paged[1], table, lengths,
                                                         {.scale = 1, .return_lse = true});
  const kvx::Tensor outs[] = {found.out, found.out}, lses[] = {*found.lse, *found.lse};
  const kvx::Tensor merged = kvx::ops::merge_attention(outs, lses).out;
  for (int i = 0; i < kWidth; ++i) {
    CHECK(std::abs(reinterpret_cast<float*>(merged.bytes())[i] - rows.row(17, 0)[i]) < 1e-5);
  }
}
