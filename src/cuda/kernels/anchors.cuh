// Making a block's anchors, and choosing blocks by them, as cpu/kernels/anchors.h does.
#pragma once

#include "cuda/kernels/rows.cuh"

namespace kvx::cuda {

enum : int32_t { kQuest, kMean, kMax, kFixed, kDynamic };  // kvx::Anchor

// Maps floats to integers in the same order. NaN counts as `for_nan`.
KVX_INLINE uint32_t rank_of(float x, float for_nan) {
  const uint32_t bits = as_bits(x == x ? x + 0.0f : for_nan);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Returns the next most important of a block's tokens after `previous`, or for -1 the most
// important. Ties go to the earlier token.
KVX_INLINE int next_important(const float* importance, int stride, int tokens, int previous) {
  const auto order = [&](int token) {
    return uint64_t{~rank_of(importance[int64_t{token} * stride], -INFINITY)} << 32 | token;
  };
  const uint64_t least = previous < 0 ? 0 : order(previous) + 1;
  uint64_t best = UINT64_MAX;
  for (int token = lane_index(); token < tokens; token += kWarp) {
    if (order(token) >= least) best = lesser(best, order(token));
  }
  return static_cast<int>(fold_lanes(best, [](uint64_t a, uint64_t b) { return lesser(a, b); }));
}

// A thread block has one warp and room for three rows. It makes the anchors of one head of one
// block.
KVX_KERNEL(make_anchors, SummarizeArguments, 1) {
  const SummaryArgument& summaries = job.summaries;
  const int block = job.blocks[blockIdx.x];
  const int head = static_cast<int>(blockIdx.y);
  const int dim = job.keys.dim;
  const int size = job.block_size;
  const bool extremes = summaries.kind == kQuest || summaries.kind == kMax;
  const int count = extremes || summaries.kind == kMean ? size : summaries.samples;
  float* const key = warp_rows(dim);
  float* const first = key + padded(dim);  // the maximum or the mean
  float* const least = first + padded(dim);
  clear_row(first, dim, extremes ? -INFINITY : 0.0f);
  clear_row(least, dim, INFINITY);
  const float* const importance = summaries.importance + (int64_t{block} * size * job.heads + head);
  for (int turn = 0, token = -1; turn < count; ++turn) {
    token = summaries.kind == kDynamic ? next_important(importance, job.heads, size, token)
                                       : static_cast<int>(int64_t{turn} * size / count);
    read_stored_row(job.keys, job.frame,
                    {static_cast<uint32_t>(block), static_cast<uint32_t>(token)}, head, key);
    for (int i = lane_index(); i < padded(dim); i += kWarp) {
      first[i] = extremes ? fmaxf(key[i], first[i]) : first[i] + key[i] / to_floats(count);
      least[i] = fminf(key[i], least[i]);
    }
  }
  const int item = element_bytes(summaries.type);
  for (int i = 0; i < summaries.count; ++i) {
    uint8_t* const to = summaries.anchors + block * summaries.block_bytes +
                        (head * summaries.count + i) * summaries.width * item;
    write_row(to, item, summaries.type, summaries.width, i ? least : first);
  }
}

// Scores are linear in q's positive and negative parts, so the query heads that share a choice and
// a KV head are added up front. A thread block makes one row of weights.
KVX_KERNEL(make_weights, SelectArguments, 4) {
  const SummaryArgument& summaries = job.summaries;
  const int members = job.query_heads / static_cast<int>(gridDim.x);
  float* const weights = job.weights + int64_t{blockIdx.x} * summaries.count * summaries.width;
  for (int i = threadIdx.x; i < summaries.width; i += kThreads) {
    float first = 0.0f;
    float second = 0.0f;
    for (int member = 0; member < members && i < job.dim; ++member) {
      const uint8_t* const row = row_at(job.q, 0, 0, blockIdx.x * members + member);
      const float x = load_number(row + i * job.q.dim_stride, job.q.type) * job.scale;
      first += summaries.count == 2 && x < 0.0f ? 0.0f : x;
      second += x > 0.0f ? 0.0f : x;
    }
    weights[i] = first;
    if (summaries.count == 2) weights[summaries.width + i] = second;
  }
}

// A warp scores one block for one list. NaN counts as greatest.
KVX_KERNEL(score_blocks, SelectArguments, 8) {
  if (warp_of_grid() >= job.size) return;
  const SummaryArgument& summaries = job.summaries;
  const int list = static_cast<int>(blockIdx.y);
  const int item = element_bytes(summaries.type);
  const int head_values = summaries.count * summaries.width;
  const int values = job.lists == 1 ? job.heads * head_values : head_values;
  const uint8_t* const anchors = summaries.anchors +
                                 job.candidates[warp_of_grid()] * summaries.block_bytes +
                                 int64_t{list * job.heads / job.lists} * head_values * item;
  const float* const weights = job.weights + int64_t{list} * head_values;
  float score = 0.0f;
  KVX_UNROLL_4
  for (int i = lane_index(); i < values; i += kWarp) {
    score = fmaf(load_number(anchors + int64_t{i} * item, summaries.type), weights[i], score);
  }
  score = sum_of_lanes(score);
  if (lane_index() == 0) {
    job.ranks[int64_t{list} * job.size + warp_of_grid()] = rank_of(score, INFINITY);
  }
}

// A thread block finds one list's best blocks. Ties go to the earlier ones.
KVX_KERNEL(pick_blocks, SelectArguments, 4) {
  const uint32_t* const ranks = job.ranks + int64_t{blockIdx.x} * job.size;
  int* const counts = reinterpret_cast<int*>(shared_memory());
  // Returns the sum of the threads' counts before the thread `end`.
  const auto sum_before = [&](int count, int end) {
    __syncthreads();
    counts[threadIdx.x] = count;
    __syncthreads();
    int sum = 0;
    for (int thread = 0; thread < end; ++thread) sum += counts[thread];
    return sum;
  };
  // The bar is the least rank that is picked. It is found bit by bit.
  uint32_t bar = 0;
  for (uint32_t bit = 1u << 31; bit != 0; bit /= 2) {
    int count = 0;
    for (int64_t i = threadIdx.x; i < job.size; i += kThreads) count += ranks[i] >= (bar | bit);
    if (sum_before(count, kThreads) >= job.count) bar |= bit;
  }
  const int64_t thread = threadIdx.x;
  const int begin = static_cast<int>(job.size * thread / kThreads);
  const int end = static_cast<int>(job.size * (thread + 1) / kThreads);
  // Each thread takes a run of the ranks. All above the bar are picked, and the first of the tied.
  int above = 0;
  int tied = 0;
  for (int i = begin; i < end; ++i) {
    above += ranks[i] > bar;
    tied += ranks[i] == bar;
  }
  const int wanted_ties = job.count - sum_before(above, kThreads);
  above = sum_before(above, threadIdx.x);
  tied = sum_before(tied, threadIdx.x);
  int32_t* pick = job.picks + int64_t{blockIdx.x} * job.count + above + lesser(tied, wanted_ties);
  for (int i = begin; i < end; ++i) {
    if (ranks[i] > bar || (ranks[i] == bar && tied++ < wanted_ties)) *pick++ = i;
  }
}

}  // namespace kvx::cuda
