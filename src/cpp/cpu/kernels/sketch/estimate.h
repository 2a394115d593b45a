// Estimates the weight of each token from its sketch.
#pragma once

#include "cpu/kernels/sketch/encode.h"
#include "cpu/kernels/sketch/products.h"
#include "cpu/kernels/sketch/tiles.h"

namespace kvx::KVX_ISA {

class EstimateKernel {
 public:
  EstimateKernel(const cpu::SketchTask& task, const SketchLoops& loops, Arena& arena)
      : task_(task),
        job_(task.job.attention),
        estimates_(task.estimates),
        layout_(task.job.summaries.sketches),
        loops_(loops),
        visibility_(job_, task.job.segment),
        bundles_(estimates_.bundles()),
        first_query_head_(estimates_.head * estimates_.rows),
        unit_of_length_(1 / length_of_factors(layout_.key_width)),
        queries_(arena.take(bundles_ * kSketchRows * layout_.key_width)),
        query_sizes_(arena.take(bundles_ * kSketchRows)),
        scaled_(arena.take(kSketchRows * layout_.key_width)) {
    rounded_.factors = arena.take<int32_t>(layout_.slabs() * kSketchRows * kSteps);
  }

  // Writes each row's log-sum-exp over the task's tiles, padded to whole bundles.
  void run(float* log_totals) {
    read_queries();
    SketchWalk walk(task_);
    SketchWalk ahead(task_, kTilesAhead);
    for (int64_t tile = task_.begin; tile < task_.end; ++tile, walk.advance(), ahead.advance()) {
      run_tile(tile, walk, ahead.sketch());
    }
    for (int bundle = 0; bundle < bundles_; ++bundle)
      add_up(bundle, log_totals + bundle * kSketchRows);
  }

 private:
  static constexpr int kTilesAhead = 2;
  // A term this far under another of its tile all but hides its token.
  static constexpr float kHidingTerm = 10;

  // A row is divided by its greatest magnitude, so that no square of it overflows.
  void read_queries() {
    const int width = layout_.key_width;
    std::fill_n(queries_, bundles_ * kSketchRows * width, 0.0f);
    std::fill_n(query_sizes_, bundles_ * kSketchRows, 0.0f);
    const Segment& segment = task_.job.segment;
    for (int row = 0; row < estimates_.rows; ++row) {
      RowBuffer query;
      RowConverter(job_.q, job_.keys.dim)
          .read(job_.q.at(segment.batch, segment.first, first_query_head_ + row), job_.rule.scale,
                query.values);
      const float size = greatest_magnitude(query.values, width);
      query_sizes_[row] = size;
      float* const to =
          queries_ + row / kSketchRows * kSketchRows * width + row % kSketchRows * kLanes;
      for (int i = 0; size > 0 && i < width; i += kLanes) {
        store(to + i * kSketchRows, load(query.values + i) / size);
      }
    }
  }

  KVX_INLINE void run_tile(int64_t tile, const SketchWalk& walk, const std::byte* next) {
    const std::byte* const sketch = walk.sketch();
    const Range tokens = walk.tokens();
    const Range heads{first_query_head_, first_query_head_ + estimates_.rows};
    const Cover cover = visibility_.cover({0, 1}, heads, tokens);
    cpu::TileState& state = estimates_.states[tile];
    state = {.is_hidden = cover == Cover::kNone, .has_terms = cover == Cover::kSome};
    if (state.is_hidden) return clear_estimates(tile);
    const auto header = load<SketchHeader>(sketch + layout_.header_at());
    state.is_read_whole = header.kind != SketchKind::kSound;

    for (int bundle = 0; bundle < bundles_; ++bundle) {
      const int first_row = bundle * kSketchRows;
      const int rows = std::min(kSketchRows, estimates_.rows - first_row);
      const bool is_finite = round_queries(bundle, rows, sketch, header.key_scale, next);
      if (!is_finite || header.kind == SketchKind::kNotFinite) [[unlikely]] {
        state.is_read_whole = true;
        return clear_estimates(tile);
      }
      const int strips = static_cast<int>(ceil_div(walk.count(), kStripTokens));
      loops_.multiply[rows - 1](sketch, next, strips, layout_.slabs(), rounded_, scores_);
      if (job_.rule.softcap > 0) cap_scores(scores_, rows * kSketchTokens, job_.rule.softcap);
      for (int row = 0; walk.count() < kSketchTokens && row < rows; ++row) {
        float* const scores = scores_ + row * kSketchTokens;
        std::fill(scores + walk.count(), scores + kSketchTokens, -INFINITY);
      }
      // The tile's mean value would let hidden tokens into the result.
      if (state.has_terms && add_terms(first_row, rows, tokens)) state.is_read_whole = true;
      weigh(tile, bundle, rows);
    }
  }

  [[gnu::noinline]] void clear_estimates(int64_t tile) const {
    for (cpu::TileEstimate& estimate : std::span(estimates_.of_tile(tile), bundles_)) {
      store_rows(estimate.greatest, splat(kLowestReference));
      store_rows(estimate.totals, Floats{});
    }
    if (estimates_.states[tile].is_hidden) return;
    std::fill_n(estimates_.weights_of(tile, 0), estimates_.rows * estimates_.row_words, 0u);
  }

  // Multiplies a bundle's queries by the sketch's steps, and rounds them. Returns false if the
  // scores might not be finite.
  KVX_INLINE bool round_queries(int bundle, int rows, const std::byte* sketch, float key_scale,
                                const std::byte* next) {
    const int width = layout_.key_width;
    const float* __restrict queries = queries_ + bundle * kSketchRows * width;
    float* __restrict scaled = scaled_;
    const std::byte* const offsets = sketch + layout_.offsets_at();
    const std::byte* const steps = sketch + layout_.steps_at();
    prefetch(next + layout_.offsets_at(), layout_.mean_value_at() - layout_.offsets_at());
    prefetch(next + layout_.header_at(), 1);
    Floats squares[kSketchRows] = {};
    Floats biases[kSketchRows] = {};
    for (int i = 0; i < width; i += kLanes) {
      const Floats step = load_steps(steps + i);
      const Floats offset = from_float16(load<Halves>(offsets + 2 * i));
      KVX_UNROLL
      for (int row = 0; row < kSketchRows; ++row) {
        const Floats query = in_register(load(queries + i * kSketchRows + row * kLanes));
        const Floats product = query * step;
        store(scaled + i * kSketchRows + row * kLanes, product);
        squares[row] = mul_add(product, product, squares[row]);
        biases[row] = mul_add(query, offset, biases[row]);
      }
    }
    // The floor keeps the reciprocal of a query of zeros finite.
    const Floats units = square_root(sum_of_four(squares) + 1e-30f) * unit_of_length_;
    const Floats sizes = load_rows(query_sizes_ + bundle * kSketchRows) * key_scale;
    store(rounded_.units, units * sizes);
    store(rounded_.biases, sum_of_four(biases) * sizes);
    alignas(64) float reciprocals[kLanes];
    store(reciprocals, 1 / units);

    // Products that take an even number of rows also read the row after the last.
    for (int row = 0; row < rows + rows % 2; ++row) {
      const Floats reciprocal = splat(reciprocals[row]);
      const float* from = scaled + row * kLanes;
      int32_t* to = rounded_.factors + row * kSteps;
      for (int i = 0; i < width;
           i += kSlab, from += kSlab * kSketchRows, to += kSketchRows * kSteps) {
        Floats x[kSlabVectors];
        KVX_UNROLL
        for (int v = 0; v < kSlabVectors; ++v)
          x[v] = load(from + v * kLanes * kSketchRows) * reciprocal;
        round_factors<Rounding<INT8_MAX, false, false, false>, false>(x, to);
      }
    }
    return !any(~(sizes < 1e30f));
  }

  // Adds the rule's terms to the scores. Returns whether they hide some tokens and not others.
  [[gnu::noinline]] bool add_terms(int first_row, int rows, Range tokens) {
    const int count = static_cast<int>(tokens.end - tokens.begin);
    bool hides_some = false;
    for (int row = 0; row < rows; ++row) {
      float terms[kSketchTokens] = {};
      const int head = first_query_head_ + first_row + row;
      visibility_.apply({0, head}, tokens, terms, 1);
      std::fill(terms + count, terms + kSketchTokens, terms[0]);
      Ints is_number = ~Ints{};
      Floats greatest = splat(-INFINITY);
      Floats negated_least = splat(-INFINITY);
      for (int t = 0; t < kSketchTokens; t += kLanes) {
        const Floats term = load(terms + t);
        is_number &= term < INFINITY;
        greatest = max(term, greatest);
        negated_least = max(-term, negated_least);
        float* const scores = scores_ + row * kSketchTokens + t;
        store(scores, term < INFINITY ? load(scores) + term : splat(-INFINITY));
      }
      const float of_alibi = job_.rule.alibi_heads ? slope_of(job_.rule, head) * count : 0;
      // The spread of a tile that is hidden from this row is NaN, and passes.
      const float spread = fold_max(greatest)[0] + fold_max(negated_least)[0];
      hides_some |= any(~is_number) || spread > kHidingTerm + of_alibi;
    }
    return hides_some;
  }

  // e^x for x up to 0, as the float whose bits are linear in x. It is up to 6% too large, which is
  // nothing beside a sketch's error.
  KVX_INLINE static Floats rough_exp(Floats x) {
    // Without this floor, products of the weights could be subnormal and slow.
    const Floats floored = max(x, splat(-69.0f));
    return from_bits(truncate(mul_add(floored, splat(0x1p23f * 1.44269504f), splat(127 << 23))));
  }

  // Turns a bundle's scores into weights. The rows past its last have no effect.
  KVX_INLINE void weigh(int64_t tile, int bundle, int rows) {
    Floats greatest[kSketchRows];
    KVX_UNROLL
    for (int row = 0; row < kSketchRows; ++row) {
      greatest[row] = splat(kLowestReference);
      if (row >= rows) continue;
      KVX_UNROLL
      for (int t = 0; t < kSketchTokens; t += kLanes) {
        greatest[row] = max(load(scores_ + row * kSketchTokens + t), greatest[row]);
      }
    }
    cpu::TileEstimate& estimate = estimates_.of_tile(tile)[bundle];
    store_rows(estimate.greatest, max_of_four(greatest));
    const int words = estimates_.row_words;
    uint32_t* to = estimates_.weights_of(tile, bundle * kSketchRows);
    Floats totals[kSketchRows] = {};
    KVX_UNROLL
    for (int row = 0; row < kSketchRows; ++row, to += words) {
      if (row >= rows) break;
      const Floats reference = splat(estimate.greatest[row]);
      const float* const scores = scores_ + row * kSketchTokens;
      for (int run = 0; run < words; run += kRunWords) {
        KVX_UNROLL
        for (int word = 0; word < kRunWords; word += kLanes) {
          const Floats first = rough_exp(load(scores + 2 * run + word) - reference);
          const Floats second = rough_exp(load(scores + 2 * run + word + kRunWords) - reference);
          totals[row] += first + second;
          store(to + run + word, join_weights(first, second));
        }
      }
    }
    store_rows(estimate.totals, sum_of_four(totals));
  }

  void add_up(int bundle, float* log_totals) const {
    Floats greatest = splat(kLowestReference);
    for (int64_t tile = task_.begin; tile < task_.end; ++tile) {
      greatest = max(load_rows(estimates_.of_tile(tile)[bundle].greatest), greatest);
    }
    Floats total{};
    for (int64_t tile = task_.begin; tile < task_.end; ++tile) {
      const cpu::TileEstimate& estimate = estimates_.of_tile(tile)[bundle];
      total += exp(load_rows(estimate.greatest) - greatest) * load_rows(estimate.totals);
    }
    for (int row = 0; row < kSketchRows; ++row)
      log_totals[row] = greatest[row] + std::log(total[row]);
  }

  alignas(64) float scores_[kSketchRows * kSketchTokens];  // [row][token]
  SketchQueries rounded_;
  const cpu::SketchTask& task_;
  const AttendJob& job_;
  const cpu::Estimates estimates_;
  const SketchLayout layout_;
  const SketchLoops& loops_;
  const cpu::TileVisibility visibility_;
  const int bundles_;
  const int first_query_head_;
  const float unit_of_length_;
  float* const queries_;  // [bundle][vector of channels][row][lane]
  float* const query_sizes_;
  float* const scaled_;  // one bundle's queries times the steps
};

}  // namespace kvx::KVX_ISA
