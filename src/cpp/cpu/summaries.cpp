#include "cpu/summaries.h"

#include <algorithm>
#include <bit>

#include "backend/packing.h"
#include "base/threads.h"

namespace kvx::cpu {

void SummaryRunner::summarize(const SummarizeJob& job) const {
  const StoredRows& keys = job.keys;
  constexpr int64_t kValuesPerTask = 1 << 15;
  const int64_t count = std::ssize(job.blocks);
  const int64_t each = ceil_div(kValuesPerTask, keys.block_size * keys.heads * keys.dim);
  parallel_for(ceil_div(count, each), threads_for(count / each), [&](int64_t task, int) {
    for (int64_t i = task * each; i < std::min(count, (task + 1) * each); ++i) {
      for (int head = 0; head < keys.heads; ++head) {
        kernels_->summarize(job, job.blocks[i], head);
      }
    }
  });
}

// The greater of q * max and q * min is q's positive part times max plus its negative part times
// min. So scores are linear, and the query heads that share a choice are added up front.
void SummaryRunner::set_weights(const SelectJob& job, int rows) {
  const Summaries& summaries = job.summaries;
  const int values = summaries.count * summaries.width;
  const int heads_per_kv_head = job.query_heads / job.keys.heads;
  weights_.reserve(int64_t{job.keys.heads} * rows * values);
  std::fill_n(weights_.data(), int64_t{job.keys.heads} * rows * values, 0.0f);
  const int32_t block = 0;
  float query[kMaxDim];
  for (int head = 0; head < job.query_heads; ++head) {
    const StoredRows as_floats{.heads = 1,
                               .dim = job.keys.dim,
                               .block_size = 1,
                               .codes = reinterpret_cast<std::byte*>(query)};
    TensorRows row = job.q;
    row.byte_offset += head * row.head_stride;
    kernels_->store(as_floats, row, {&block, 1, 1, job.batch, job.token});
    const int64_t weight_row = rows == 1 ? head / heads_per_kv_head : head;
    float* const weights = weights_.data() + weight_row * values;
    for (int i = 0; i < job.keys.dim; ++i) {
      const float x = query[i] * job.scale;
      weights[i] += summaries.count == 1 ? x : std::max(x, 0.0f);
      if (summaries.count == 2) weights[summaries.width + i] += std::min(x, 0.0f);
    }
  }
}

void SummaryRunner::select(const SelectJob& job) {
  const int64_t size = std::ssize(job.candidates);
  const int64_t stride = round_up(size, 16);
  const int rows = std::max(job.lists / job.keys.heads, 1);
  const int64_t each = round_up(ceil_div(1 << 20, job.summaries.block_bytes * rows), 16);
  const int threads = threads_for(size * job.summaries.block_bytes * rows / kBytesPerThread);
  set_weights(job, rows);
  // A sequence grows by a block at a time, so the memory grows in larger steps.
  const int64_t room = std::bit_ceil<uint64_t>(stride);
  scores_.reserve(job.lists * room);
  places_.resize(std::max<size_t>(places_.size(), std::min(threads, job.lists) * room));

  const int64_t tasks = std::max<int64_t>(ceil_div(size, each), threads);
  parallel_for(tasks, threads, [&](int64_t task, int) {
    const int64_t first = size * task / tasks;
    const int64_t end = size * (task + 1) / tasks;
    kernels_->score_blocks({job.summaries, job.candidates.subspan(first, end - first),
                            job.keys.heads, rows, weights_.data(), job.lists == 1,
                            scores_.data() + first, stride});
  });
  parallel_for(job.lists, std::min(threads, job.lists), [&](int64_t list, int worker) {
    float* const scores = scores_.data() + list * stride;
    int32_t* const places = places_.data() + worker * room;
    const int64_t found = kernels_->shortlist(scores, size, job.count, places);
    std::nth_element(places, places + job.count, places + found, [scores](int32_t a, int32_t b) {
      return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
    });
    std::sort(places, places + job.count);
    std::copy_n(places, job.count, job.picks + list * job.list_stride);
  });
}

void SummaryRunner::add_importance(const ImportanceJob& job) {
  constexpr int64_t kTaskTokens = 768;
  constexpr int64_t kTaskRows = 256;
  const AttendJob& attention = job.attention;
  const int threads = available_threads();
  const Task largest{attention.segments.data(), 0, 1, 0, kTaskRows, 0, 0};
  if (attention.segments.empty()) return;
  const int64_t floats =
      kTaskTokens + kernels_->weigh_tokens(attention, largest, {}, nullptr, nullptr);
  scratch_.reserve(threads * floats);
  Interruption* const interruption = kernel_interruption();
  // The segments run one after the other, as those of two query heads add to the same numbers.
  for (const Segment& segment : attention.segments) {
    const int64_t parts = ceil_div(segment.end, kTaskTokens);
    const int64_t rows = attention.rows(segment);
    if (rows == 0) continue;
    const Segment& sequence = job.sequences[segment.batch];
    const HostVisibility visibility(attention, segment);
    parallel_for(parts * attention.heads(segment), threads, [&](int64_t index, int worker) {
      const int head = attention.first_head(segment) + static_cast<int>(index / parts);
      const int64_t begin = index % parts * kTaskTokens;
      const int64_t end = std::min(begin + kTaskTokens, segment.end);
      float* const totals = scratch_.data() + worker * floats;
      std::fill_n(totals, kTaskTokens, 0.0f);
      for (int64_t row = 0; row < rows; row += kTaskRows) {
        if (is_requested(interruption)) return;
        const int count = static_cast<int>(std::min(kTaskRows, rows - row));
        const Task task{&segment, head, 1, attention.first_row(segment) + row, count, begin, end};
        kernels_->weigh_tokens(attention, task, job.lse, totals + kTaskTokens, totals);
      }
      for (int64_t token = begin; token < end; ++token) {
        const int64_t place = visibility.index_of(token);
        const int64_t slot =
            sequence.blocks[place / job.block_size] * job.block_size + place % job.block_size;
        job.importance[slot * attention.keys.heads + head] += totals[token - begin];
      }
    });
  }
}

}  // namespace kvx::cpu
