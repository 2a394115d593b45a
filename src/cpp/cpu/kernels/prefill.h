// Attention for many rows a head. It is bound by arithmetic: a tile of tokens is decoded to floats
// once, and then meets every *panel* of rows in two register-blocked matrix products.
//
// A panel keeps its rows in the lanes. So queries, scores and sums are [index][row], keys and
// values need no transposing, the softmax needs no sum across lanes, and any head size fits.
#pragma once

#include "cpu/kernels/task.h"

namespace kvx::KVX_ISA {

inline constexpr int kPanel = kPanelVectors * kLanes;

// out[i][row] (+)= the sum over k < depth of factors[i * i_stride + k * k_stride] * panel[k][row],
// for i < kCount.
template <int kCount, bool kAdd>
KVX_INLINE void multiply_block(const float* factors, int64_t i_stride, int64_t k_stride,
                               const float* panel, int depth, float* out) {
  Floats sums[kCount][kPanelVectors];
  KVX_UNROLL
  for (int i = 0; i < kCount * kPanelVectors; ++i) {
    sums[i / kPanelVectors][i % kPanelVectors] = kAdd ? load(out + i * kLanes) : Floats{};
  }
  KVX_PRAGMA(GCC unroll 4)
  for (int k = 0; k < depth; ++k, panel += kPanel, factors += k_stride) {
    Floats rows[kPanelVectors];
    KVX_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) rows[v] = load(panel + v * kLanes);
    KVX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Floats factor = splat(factors[i * i_stride]);
      KVX_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[i][v] = mul_add(factor, rows[v], sums[i][v]);
    }
  }
  KVX_UNROLL
  for (int i = 0; i < kCount * kPanelVectors; ++i) {
    store(out + i * kLanes, sums[i / kPanelVectors][i % kPanelVectors]);
  }
}

// The same for i < count, which is even.
template <bool kAdd>
KVX_INLINE void multiply(const float* factors, int64_t i_stride, int64_t k_stride, int count,
                         const float* panel, int depth, float* out) {
  // Blocks of 2 have too few sums in flight, so two of 4 replace one of 6 and one of 2.
  const int narrow = kPanelDepth == 6 && count > 6 && count % 6 == 2 ? 8 : 0;
  int i = 0;
  for (; i + kPanelDepth <= count - narrow; i += kPanelDepth) {
    multiply_block<kPanelDepth, kAdd>(factors + i * i_stride, i_stride, k_stride, panel, depth,
                                      out + i * kPanel);
  }
  for (; kPanelDepth > 4 && i + 4 <= count; i += 4) {
    multiply_block<4, kAdd>(factors + i * i_stride, i_stride, k_stride, panel, depth,
                            out + i * kPanel);
  }
  if (i < count) {
    multiply_block<2, kAdd>(factors + i * i_stride, i_stride, k_stride, panel, depth,
                            out + i * kPanel);
  }
}

class PrefillKernel : TaskView {
 public:
  PrefillKernel(const AttendJob& job_, const cpu::Task& task_, Arena& arena)
      : TaskView(job_, task_),
        panels_(static_cast<int>(ceil_div(task.rows, kPanel))),
        channels_(static_cast<int>(round_up(job.values.dim, 2))),
        // The extra line spreads a column over the sets of the L1 cache.
        key_stride_(padded(job.keys.dim) + 16),
        value_stride_(padded(job.values.dim) + 16),
        panel_floats_((job.keys.dim + channels_ + 2) * kPanel),
        panel_memory_(arena.take(int64_t{task.heads} * panels_ * panel_floats_)),
        keys_(arena.take(kTokens * key_stride_)),
        values_(arena.take(kTokens * value_stride_)),
        scores_(arena.take(kTokens * kPanel)) {}

  // Returns whether any token was hidden from some of the rows that read it.
  bool run(float* partials) {
    for (int head = 0; head < task.heads; ++head) {
      for (int row = 0; row < task.rows; row += kPanel) start(panel(head, row));
    }
    bool masked = false;
    const int64_t end = visible_end();
    for (int64_t token = task.begin; token < end; token += kTokens) {
      for (int head = 0; head < task.heads; ++head) {
        masked |= run_tile(head, {token, std::min(token + kTokens, end)}, end);
      }
    }
    for (int head = 0; head < task.heads; ++head) {
      for (int row = 0; row < task.rows; row += kPanel) write(panel(head, row), partials);
    }
    return masked;
  }

 private:
  static constexpr int kTokens = 48;

  struct Panel {
    int head, row, count;
    float *queries, *sums, *references, *totals;
  };

  Panel panel(int head, int row) const {
    float* const queries = panel_memory_ + (int64_t{head} * panels_ + row / kPanel) * panel_floats_;
    float* const sums = queries + job.keys.dim * kPanel;
    float* const references = sums + channels_ * kPanel;
    return {head, row, std::min(kPanel, task.rows - row), queries, sums, references,
            references + kPanel};
  }

  void start(const Panel& rows) const {
    std::fill_n(rows.queries, panel_floats_, 0.0f);
    std::fill_n(rows.references, kPanel, kLowestReference);
    RowBuffer buffer;
    for (int row = 0; row < rows.count; ++row) {
      read_query(rows.head, rows.row + row, buffer.values);
      for (int i = 0; i < job.keys.dim; ++i) rows.queries[i * kPanel + row] = buffer.values[i];
    }
  }

  void decode(const Pool& pool, int head, Range tokens, float* rows, int stride) const {
    SlotWalk slot(pool, task.segment->blocks, tokens.begin);
    for (int64_t token = tokens.begin; token < tokens.end; ++token, slot.advance(), rows += stride) {
      slot.decode(task.first_head + head, rows);
    }
    if ((tokens.end - tokens.begin) % 2 != 0) std::fill_n(rows, stride, 0.0f);
  }

  void fetch(const Pool& pool, int head, Range tokens) const {
    const int64_t bytes = info(pool.format).row_bytes(pool.dim);
    SlotWalk slot(pool, task.segment->blocks, tokens.begin);
    for (int64_t token = tokens.begin; token < tokens.end; ++token, slot.advance()) {
      prefetch(slot.codes() + (task.first_head + head) * pool.head_stride, bytes);
    }
  }

  bool run_tile(int head, Range tile, int64_t end) const {
    const int next_head = (head + 1) % task.heads;
    const Range next = next_head ? tile : Range{tile.end, std::min(tile.end + kTokens, end)};
    bool decoded = false, masked = false;
    for (int index = 0; index < panels_; ++index) {
      const Panel rows = panel(head, index * kPanel);
      const Range askers = queries(rows.row, rows.count);
      const Range tokens{tile.begin, std::min(tile.end, visibility.limit(askers.end - 1))};
      const Cover cover = visibility.cover(askers, query_heads(head, 1), tokens);
      if (cover == Cover::kNone) continue;
      if (!std::exchange(decoded, true)) {
        decode(job.keys, head, tile, keys_, key_stride_);
        decode(job.values, head, tile, values_, value_stride_);
      }
      masked |= cover == Cover::kSome;
      const int64_t ahead = next.end - next.begin;
      const Range share{next.begin + ahead * index / panels_,
                        next.begin + ahead * (index + 1) / panels_};
      fetch(job.keys, next_head, share);
      score(rows, tokens, cover);
      fetch(job.values, next_head, share);
      weigh(rows, static_cast<int>(tokens.end - tokens.begin));
    }
    return masked;
  }

  [[gnu::noinline]] void score(const Panel& rows, Range tokens, Cover cover) const {
    const int count = static_cast<int>(tokens.end - tokens.begin);
    multiply<false>(keys_, key_stride_, 1, count + count % 2, rows.queries, job.keys.dim, scores_);
    if (job.softcap > 0) cap_scores(scores_, count * kPanel, job.softcap);
    for (int row = rows.row; cover == Cover::kSome && row < rows.row + rows.count; ++row) {
      visibility.apply(query(row), query_head(rows.head, row), tokens, scores_ + row - rows.row,
                       kPanel);
    }
  }

  [[gnu::noinline]] void weigh(const Panel& rows, int count) const {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      float* const scores = scores_ + lane;
      Floats reference = load(rows.references + lane), total = load(rows.totals + lane);
      Floats greatest = reference;
      for (int t = 0; t < count; ++t) greatest = max(load(scores + t * kPanel), greatest);
      if (any(greatest - reference > kHeadroom)) {
        const Floats shrink = exp(reference - greatest);
        reference = greatest;
        total *= shrink;
        for (float* sums = rows.sums + lane; sums < rows.references; sums += kPanel) {
          store(sums, load(sums) * shrink);
        }
      }
      Floats tile_total{};
      for (int t = 0; t < count; ++t) {
        const Floats weight = exp(load(scores + t * kPanel) - reference);
        tile_total += weight;
        store(scores + t * kPanel, weight);
      }
      store(rows.references + lane, reference);
      store(rows.totals + lane, total + tile_total);
    }
    multiply<true>(values_, 1, value_stride_, channels_, scores_, count, rows.sums);
  }

  void write(const Panel& rows, float* partials) const {
    for (int row = 0; row < rows.count; ++row) {
      float* const result = partials + partial_offset(rows.head, rows.row + row);
      for (int i = 0; i < job.values.dim; ++i) result[i] = rows.sums[i * kPanel + row];
      std::fill(result + job.values.dim, result + partial.reference, 0.0f);
      result[partial.reference] = rows.references[row];
      result[partial.total] = rows.totals[row];
    }
  }

  const int panels_, channels_, key_stride_, value_stride_, panel_floats_;
  float* const panel_memory_;
  float* const keys_;
  float* const values_;
  float* const scores_;
};

}  // namespace kvx::KVX_ISA
