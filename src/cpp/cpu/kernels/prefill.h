// Attention for many rows a head. It is bound by arithmetic: a tile of tokens is decoded
// once, and then meets every panel of rows in two matrix products.
//
// Queries, scores and sums are [index][row]. So keys and values need no transposing, the softmax
// needs no sum across lanes, and any head size fits.
#pragma once

#include "cpu/kernels/integer_panel.h"

namespace kvx::KVX_ISA {

inline constexpr int kPrefillTile = 48;
static_assert(kPrefillTile >= kPanel, "a panel's queries are staged in a tile");

// Holds one head of the current tile of keys or values, as floats or as `unpack` leaves it, and
// prefetches the next.
class DecodedTiles {
 public:
  using Decode = decltype(RowCodec::decode);

  DecodedTiles(const StoredRows& stored, const cpu::Task& task, Arena& arena,
               Decode unpack = nullptr)
      // The extra line spreads a column over the sets of the L1 cache.
      : stride(padded(stored.dim) + 16),
        rows(arena.take(kPrefillTile * stride)),
        stored_(stored),
        task_(task),
        decode_(unpack ? unpack : row_codec(stored.format).decode) {}

  // The tile that was ahead becomes current, and `tokens` are ahead.
  void advance(Range tokens) {
    std::swap(current_, ahead_);
    ahead_->count = static_cast<int>(tokens.end - tokens.begin);
    ahead_->first = tokens.begin;
    SlotWalk walk(stored_, *task_.segment, tokens.begin);
    for (int t = 0; t < ahead_->count; ++t, walk.advance()) {
      ahead_->slots[t] = walk.codes();
      ahead_->scales[t] = walk.scales();
      if (stored_.has_token_scales()) __builtin_prefetch(ahead_->scales[t] + task_.first_head);
    }
  }

  // Decodes a head into `rows`, and aims at the head to come, which is `work` away.
  void open(int head, int64_t work) {
    const int kv_head = task_.first_head + head;
    const int count = current_->count;
    if (stored_.is_centred()) {
      SlotWalk walk(stored_, *task_.segment, current_->first);
      for (int t = 0; t < count; ++t, walk.advance()) walk.decode(kv_head, rows + t * stride);
    } else {
      for (int t = 0; t < count; ++t) {
        decode_(current_->slots[t] + kv_head * stored_.head_stride, stored_.dim,
                stored_.scales ? current_->scales[t][kv_head] : 1, rows + t * stride);
      }
    }
    if (count % 2 != 0) std::fill_n(rows + count * stride, stride, 0.0f);
    const bool last = head + 1 == task_.heads;
    const Slots& next = last ? *ahead_ : *current_;
    lookahead.aim(next.slots, next.count,
                  (last ? task_.first_head : kv_head + 1) * stored_.head_stride,
                  info(stored_.format).row_bytes(stored_.dim), work * count * stored_.dim);
  }

  const float* row(int token) const { return rows + token * stride; }

  const int stride;
  float* const rows;
  RowLookahead lookahead;

 private:
  struct Slots {
    int64_t first = 0;
    int count = 0;
    const std::byte* slots[kPrefillTile];
    const float* scales[kPrefillTile];
  };

  const StoredRows& stored_;
  const cpu::Task& task_;
  const Decode decode_;
  Slots tiles_[2];
  Slots *current_ = tiles_, *ahead_ = tiles_ + 1;
};

class PrefillKernel : TaskView {
 public:
  PrefillKernel(const AttendJob& job_, const cpu::Task& task_, Arena& arena)
      : TaskView(job_, task_),
        panels_(static_cast<int>(ceil_div(task.rows, kPanel))),
        query_floats_(padded(job.keys.dim) * kPanel),
        panel_floats_(query_floats_ + (partial.reference + 2) * kPanel),
        panel_memory_(arena.take(int64_t{task.heads} * panels_ * panel_floats_)),
        scores_(arena.take(kPrefillTile * kPanel)),
        integers_(integer_scorer(job.keys)),
        keys_(job.keys, task, arena, integers_.unpack),
        values_(job.values, task, arena) {}

  // Returns whether any token was hidden from some of the rows that read it.
  bool run(float* partials) {
    for (int head = 0; head < task.heads; ++head) {
      for (int row = 0; row < task.rows; row += kPanel) start(panel(head, row));
    }
    bool masked = false;
    for (const Range run : visible_runs(kPrefillTile)) {
      const auto tile_at = [&run](int64_t token) {
        return Range{std::min(token, run.end), std::min(token + kPrefillTile, run.end)};
      };
      keys_.advance(tile_at(run.begin));
      values_.advance(tile_at(run.begin));
      for (int64_t token = run.begin; token < run.end; token += kPrefillTile) {
        if (is_requested(task.interruption)) return false;
        keys_.advance(tile_at(token + kPrefillTile));
        values_.advance(tile_at(token + kPrefillTile));
        for (int head = 0; head < task.heads; ++head) masked |= run_tile(head, tile_at(token));
      }
    }
    for (int head = 0; head < task.heads; ++head) {
      for (int row = 0; row < task.rows; row += kPanel) write(panel(head, row), partials);
    }
    return masked;
  }

  // Adds up the weights that the rows, of one head, give to each of the task's tokens.
  void weigh_tokens(const TensorRows& lse, float* totals) {
    for (int row = 0; row < task.rows; row += kPanel) {
      const Panel rows = panel(0, row);
      start(rows);
      std::fill_n(rows.references, kPanel, INFINITY);
      for (int i = 0; i < rows.count; ++i) {
        const float reference = load<float>(row_of(lse, 0, row + i));
        if (reference != -INFINITY) rows.references[i] = reference;
      }
    }
    const int64_t end = seen_end();
    const auto tile_at = [end](int64_t token) {
      return Range{std::min(token, end), std::min(token + kPrefillTile, end)};
    };
    keys_.advance(tile_at(task.begin));
    for (int64_t token = task.begin; token < end; token += kPrefillTile) {
      keys_.advance(tile_at(token + kPrefillTile));
      weigh_tile(tile_at(token), totals + (token - task.begin));
    }
  }

 private:
  struct Panel {
    int head, row, count;
    float *queries, *sums, *references, *totals;
  };

  Panel panel(int head, int row) const {
    float* const queries = panel_memory_ + (int64_t{head} * panels_ + row / kPanel) * panel_floats_;
    float* const sums = queries + query_floats_;
    float* const references = sums + partial.reference * kPanel;
    return {head,
            row,
            std::min(kPanel, task.rows - row),
            queries,
            sums,
            references,
            references + kPanel};
  }

  void start(const Panel& rows) const {
    std::fill(rows.sums, rows.queries + panel_floats_, 0.0f);
    std::fill_n(rows.references, kPanel, kLowestReference);
    float* const staged = keys_.rows;  // which holds no keys yet
    for (int row = 0; row < rows.count; ++row) {
      prefetch(row_of(job.q, rows.head, rows.row + row), job.keys.dim * job.q.dtype.bytes());
    }
    for (int row = 0; row < rows.count; ++row) {
      read_query(rows.head, rows.row + row, staged + row * keys_.stride);
      if (integers_.round) integers_.round(staged + row * keys_.stride, job.keys.dim);
    }
    std::fill(staged + rows.count * keys_.stride, staged + kPanel * keys_.stride, 0.0f);
    for (int row = 0; row < kPanel; row += kLanes) {
      for (int i = 0; i < job.keys.dim; i += kLanes) {
        Floats square[kLanes];
        KVX_UNROLL
        for (int j = 0; j < kLanes; ++j) square[j] = load(staged + (row + j) * keys_.stride + i);
        transpose(square);
        KVX_UNROLL
        for (int j = 0; j < kLanes; ++j) store(rows.queries + (i + j) * kPanel + row, square[j]);
      }
    }
  }

  bool run_tile(int head, Range tile) {
    bool opened = false;
    bool masked = false;
    for (int index = 0; index < panels_; ++index) {
      const Panel rows = panel(head, index * kPanel);
      const Range panel_queries = queries(rows.row, rows.count);
      Range tokens = visibility.trim(panel_queries, tile);
      if (tokens.end <= tokens.begin) continue;
      const int skipped = static_cast<int>(tokens.begin - tile.begin) & ~1;  // keys go in pairs
      tokens.begin = tile.begin + skipped;
      const Cover cover = visibility.cover(panel_queries, query_heads(head, 1), tokens);
      if (cover == Cover::kNone) continue;
      if (!std::exchange(opened, true)) {
        keys_.open(head, panels_ - index);
        values_.open(head, panels_ - index);
      }
      masked |= cover == Cover::kSome;
      score(rows, keys_.row(skipped), tokens, cover);
      weigh(rows, static_cast<int>(tokens.end - tokens.begin));
      accumulate(rows, values_.row(skipped), static_cast<int>(tokens.end - tokens.begin));
    }
    return masked;
  }

  void weigh_tile(Range tokens, float* totals) {
    bool opened = false;
    for (int index = 0; index < panels_; ++index) {
      const Panel rows = panel(0, index * kPanel);
      const Cover cover =
          visibility.cover(queries(rows.row, rows.count), query_heads(0, 1), tokens);
      if (cover == Cover::kNone) continue;
      if (!std::exchange(opened, true)) keys_.open(0, panels_ - index);
      score(rows, keys_.rows, tokens, cover);
      for (int t = 0; t < tokens.end - tokens.begin; ++t) {
        Floats total{};
        for (int lane = 0; lane < kPanel; lane += kLanes) {
          const Floats lse = load(rows.references + lane);
          total += lse == INFINITY ? Floats{} : exp(load(scores_ + t * kPanel + lane) - lse);
        }
        totals[t] += fold_sum(total)[0];
      }
    }
  }

  // It is not inlined, so that each product has all the registers.
  [[gnu::noinline]] void score(const Panel& rows, const float* keys, Range tokens, Cover cover) {
    const int count = static_cast<int>(tokens.end - tokens.begin);
    const int even = count + count % 2;
    const int dim = job.keys.dim;
    if (integers_.score) {
      integers_.score(keys, keys_.stride, even, rows.queries, dim, scores_, keys_.lookahead);
    } else {
      multiply<false>(keys, keys_.stride, 1, even, rows.queries, dim, scores_, keys_.lookahead);
    }
    if (job.rule.softcap > 0) cap_scores(scores_, count * kPanel, job.rule.softcap);
    for (int row = rows.row; cover == Cover::kSome && row < rows.row + rows.count; ++row) {
      visibility.apply(query_row(rows.head, row), tokens, scores_ + row - rows.row, kPanel);
    }
  }

  // Turns the scores into weights.
  [[gnu::noinline]] void weigh(const Panel& rows, int count) const {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      float* const scores = scores_ + lane;
      Floats reference = load(rows.references + lane);
      Floats total = load(rows.totals + lane);
      // Two maxima, from both ends, halve the chain of dependent instructions.
      Floats greatest = reference;
      Floats other = reference;
      for (int t = 0; t < (count + 1) / 2; ++t) {
        greatest = max(load(scores + t * kPanel), greatest);
        other = max(load(scores + (count - 1 - t) * kPanel), other);
      }
      greatest = max(greatest, other);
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
  }

  [[gnu::noinline]] void accumulate(const Panel& rows, const float* values, int count) {
    const int dim = job.values.dim;
    multiply<true>(values, 1, values_.stride, dim + dim % 2, scores_, count, rows.sums,
                   values_.lookahead);
  }

  void write(const Panel& rows, float* partials) const {
    float* const first = partials + partial_offset(rows.head, rows.row);
    for (int row = 0; row < rows.count; row += kLanes) {
      for (int i = 0; i < partial.reference; i += kLanes) {
        Floats square[kLanes];
        KVX_UNROLL
        for (int j = 0; j < kLanes; ++j) square[j] = load(rows.sums + (i + j) * kPanel + row);
        transpose(square);
        KVX_UNROLL
        for (int j = 0; j < kLanes; ++j) {
          if (row + j < rows.count) store(first + (row + j) * partial.stride + i, square[j]);
        }
      }
    }
    for (int row = 0; row < rows.count; ++row) {
      first[row * partial.stride + partial.reference] = rows.references[row];
      first[row * partial.stride + partial.total] = rows.totals[row];
    }
  }

  const int panels_, query_floats_, panel_floats_;
  float* const panel_memory_;
  float* const scores_;
  const IntegerScorer integers_;
  DecodedTiles keys_, values_;
};

}  // namespace kvx::KVX_ISA
