// Attention on integer products, for keys and values that are both stored as integers. It serves
// decode and prefill alike: one head of a tile of 32 tokens is staged once, and then meets each
// *bundle* of up to 4 rows.
#pragma once

#include "cpu/kernels/finish.h"
#include "cpu/kernels/integer/unpacked.h"

namespace kvx::KVX_ISA {

class IntegerKernel : TaskView {
 public:
  // The decode kernel cannot read centred rows. They come here at either precision.
  static bool suits(const AttendJob& job, const IntegerLoops& loops) {
    const auto reads = [](const StoredRows& stored) {
      return integer_format(stored.format) && (stored.dim >= kSlab || stored.is_centred());
    };
    if (!reads(job.keys) || !reads(job.values)) return false;
    if (job.keys.is_centred() || job.values.is_centred()) return true;
    // Weights that share a byte's range in pairs are too coarse for q8_0, and gain it little time.
    if (job.values.format == Format::kQ8_0 && loops.values.bytes.limits_pairs) return false;
    return job.precision == Precision::kFast && loops.are_fast;
  }

  IntegerKernel(const AttendJob& job_, const cpu::Task& task_, const IntegerLoops& loops,
                Arena& arena)
      : TaskView(job_, task_),
        key_loops_(loops_for(job.keys, loops.keys)),
        value_loops_(loops_for(job.values, loops.values)),
        keys_(job.keys, task, key_loops_, arena),
        values_(job.values, task, value_loops_, arena),
        prefetch_(job, task, kSlab, keys_.prefetch_shares() + values_.prefetch_shares(), arena),
        bundles_(static_cast<int>(ceil_div(task.rows, kIntegerRows))),
        unpacked_loops_(loops.unpacked),
        unpacked_keys_(keys_, bundles_, arena),
        unpacked_values_(values_, bundles_, arena),
        bundle_list_(arena.take<Bundle>(task.heads * bundles_)),
        rounded_(arena.take<RoundedWeights>(2 * values_.spans)) {
    for (int index = 0; index < task.heads * bundles_; ++index) {
      const Bundle bundle = make_bundle(index, arena);
      if (bundle_list_) bundle_list_[index] = bundle;
    }
  }

  // Returns whether the results may need repair_rows. A scale that the products cannot take makes
  // them NaN, even if its token is hidden.
  bool run(float* partials) {
    std::fill_n(rounded_, 2 * values_.spans, RoundedWeights{});
    for (int index = 0; index < task.heads * bundles_; ++index) start(bundle_list_[index]);
    for (const Range run : visible_runs(kSlab)) {
      const auto look_ahead_to = [&](int64_t token) {
        const Range tokens{std::min(token, run.end), std::min(token + kSlab, run.end)};
        prefetch_.aim(tokens);
        keys_.advance(tokens, prefetch_);
        values_.advance(tokens, prefetch_);
      };
      look_ahead_to(run.begin);
      for (int64_t token = run.begin; token < run.end; token += kSlab) {
        if (is_requested(task.interruption)) return false;
        look_ahead_to(token + kSlab);
        run_tile({token, std::min(token + kSlab, run.end)});
      }
    }
    for (int index = 0; index < task.heads * bundles_; ++index)
      write(bundle_list_[index], partials);
    return true;
  }

 private:
  struct Bundle {
    Floats totals;  // Lane i belongs to row i % kIntegerRows.
    Floats poison;  // 0, or NaN in some lane
    float references[kIntegerRows];
    int head, row, count;
    bool has_fine_queries;
    RoundedQueries passes[2];  // coarse, and fine
    float* query_sums;         // [span][row], for keys with offsets
    float* queries;            // [slab][row][channel], for centred keys
    float* sums;               // [slab][row][column]
    Floats* offsets;  // [span][row]: the lanes add up to what each of the span's sums lacks
    float* end;       // of all these arrays, which lie together
  };

  template <class Loops>
  const Loops& loops_for(const StoredRows& stored, const LoopsByCode<Loops>& loops) const {
    return integer_format(stored.format)->has_nibbles ? loops.nibbles : loops.bytes;
  }

  Bundle make_bundle(int index, Arena& arena) const {
    Bundle rows{};
    rows.head = index / bundles_;
    rows.row = index % bundles_ * kIntegerRows;
    rows.count = std::min(kIntegerRows, task.rows - rows.row);
    for (RoundedQueries& pass : rows.passes) {
      pass.factors = arena.take<int32_t>(keys_.slabs * kIntegerRows * key_loops_.factor_words);
      pass.biases = arena.take(keys_.spans * kIntegerRows);
    }
    rows.query_sums = arena.take(keys_.format.has_offsets ? keys_.spans * kIntegerRows : 0);
    rows.queries = arena.take(job.keys.is_centred() ? keys_.slabs * kIntegerRows * kSlab : 0);
    rows.sums = arena.take(values_.slabs * kIntegerRows * kSlab);
    rows.offsets = arena.take<Floats>(values_.spans * kIntegerRows);
    rows.end = arena.take(0);
    return rows;
  }

  void start(Bundle& rows) const {
    std::fill(reinterpret_cast<float*>(rows.passes[0].factors), rows.end, 0.0f);
    for (int row = 0; row < rows.count; ++row) {
      rows.references[row] = kLowestReference;
      round_query(rows, row);
    }
  }

  // The least unit at which a query's factors, and the sums of their products, fit.
  float unit_of(const float* query) const {
    // With this floor, the reciprocal does not overflow.
    constexpr float kLeastUnit = 1e-37f;
    const int width = padded(job.keys.dim);
    float unit = greatest_magnitude(query, width) / key_loops_.greatest_factor;
    if (key_loops_.scales_pairs) {
      Floats sizes{};
      for (int i = 0; i < width; i += kLanes) sizes += magnitude(load(query + i));
      unit = fold_sum(sizes)[0] / kUnitsOfScaledPairs;
    }
    return std::max(unit, kLeastUnit);
  }

  void round_query(Bundle& rows, int row) const {
    const int dim = job.keys.dim;
    alignas(64) float query[kMaxDim + 1];
    read_query(rows.head, rows.row + row, query);
    query[dim] = 0;
    for (int slab = 0; job.keys.is_centred() && slab < keys_.slabs; ++slab) {
      std::copy_n(query + slab * kSlab, kSlab, rows.queries + (slab * kIntegerRows + row) * kSlab);
    }

    const float unit = unit_of(query);
    Floats squares{};
    for (int i = 0; i < dim; i += kLanes) {
      const Floats x = load(query + i) * (1 / unit);
      store(query + i, x);
      squares = mul_add(x, x, squares);
    }
    const float least = keys_.format.least_query_units;
    const bool is_coarse = !key_loops_.scales_pairs && fold_sum(squares)[0] < least * least * dim;
    const bool refines = job.precision == Precision::kExact || is_coarse;
    rows.has_fine_queries |= refines;
    rows.passes[0].units[row] = unit;
    rows.passes[1].units[row] = rows.passes[0].units[row] / kSignedFineSteps;

    for (int slab = 0; slab < keys_.slabs; ++slab) {
      alignas(64) float reordered[kSlab];
      const float* terms = query + slab * kSlab;
      if (!keys_.is_in_order) {
        KVX_UNROLL
        for (int i = 0; i < kSlab; ++i) reordered[i] = query[keys_.channel_at(slab * kSlab + i)];
        terms = reordered;
      }
      const int word = (slab * kIntegerRows + row) * key_loops_.factor_words;
      float sums[2] = {};
      key_loops_.round_query_slab(terms, rows.passes[0].factors + word,
                                  refines ? rows.passes[1].factors + word : nullptr, sums);
      const int at = (keys_.spans > 1 ? slab : 0) * kIntegerRows + row;
      for (int pass = 0; pass < 2; ++pass) {
        rows.passes[pass].biases[at] -= keys_.zero * sums[pass] * rows.passes[pass].units[row];
      }
      if (keys_.format.has_offsets) rows.query_sums[at] += std::reduce(terms, terms + kSlab) * unit;
    }
  }

  // A bundle's values wait until the next one has its scores. The CPU works on those while the long
  // chains of the softmax and the rounding run out.
  [[gnu::noinline]] void run_tile(Range tokens) {
    const Cover whole = visibility.cover(queries(0, task.rows), query_heads(0, task.heads), tokens);
    if (whole == Cover::kNone) return;
    const Bundle* waiting = nullptr;
    int open_head = -1;
    Floats poison{};
    for (Bundle& rows : std::span(bundle_list_, task.heads * bundles_)) {
      Cover cover = whole;
      if (whole == Cover::kSome) {
        cover = visibility.cover(queries(rows.row, rows.count), query_heads(rows.head, 1), tokens);
        if (cover == Cover::kNone) continue;
      }
      const bool opens = std::exchange(open_head, rows.head) != rows.head;
      if (opens) {
        keys_.open(rows.head, prefetch_);
        unpacked_keys_.open();
      }
      score(rows);
      if (waiting) accumulate(*waiting);
      if (opens) {
        values_.open(rows.head, prefetch_);
        unpacked_values_.open();
        poison = values_.has_plain_scales() ? Floats{} : poison_of_values();
      }
      rows.poison += poison;
      if (job.rule.softcap > 0) cap_scores(scores_, rows.count * kSlab, job.rule.softcap);
      if (cover == Cover::kSome || tokens.end - tokens.begin < kSlab) hide(rows, tokens, cover);
      if (rows.count == 1) {
        weigh<1>(rows);
      } else if (rows.count == 2) {
        weigh<2>(rows);
      } else {
        weigh<kIntegerRows>(rows);
      }
      waiting = &rows;
    }
    if (waiting) accumulate(*waiting);
  }

  // Rounding would hide a scale that is not finite, or is negative where factors are unsigned.
  Floats poison_of_values() const {
    const float least = value_loops_.has_unsigned_factors ? 0 : -FLT_MAX;
    Ints is_fine = ~Ints{};
    for (int i = 0; i < values_.spans * kSlab; i += kLanes) {
      const Floats scale = load(values_.scales(0) + i);
      is_fine &= (scale >= least) & (scale <= FLT_MAX);
    }
    return (Floats)~is_fine;
  }

  // Adds terms[token] * factors[row] to the scores.
  void add_to_scores(const Bundle& rows, const float* terms, const float* factors) {
    for (int row = 0; row < rows.count; ++row) {
      const Floats factor = splat(factors[row]);
      KVX_UNROLL
      for (int t = 0; t < kSlab; t += kLanes) {
        float* const at = scores_ + row * kSlab + t;
        store(at, mul_add(load(terms + t), factor, load(at)));
      }
    }
  }

  KVX_INLINE void score(const Bundle& rows) {
    static constexpr float kZeros[kSlab] = {};
    const bool is_unpacked = unpacked_keys_.serves(rows.count);
    const auto multiply =
        is_unpacked ? unpacked_loops_.multiply_keys : key_loops_.multiply[rows.count - 1];
    const Slabs slabs = is_unpacked ? unpacked_keys_.slabs() : keys_.all_slabs();
    const std::span<const TileCentre> centres = keys_.centres();
    alignas(64) float products[kLanes] = {};
    if (!centres.empty()) {
      store(products, is_unpacked ? products_with<true>(rows, unpacked_keys_.centre())
                                  : products_with<false>(rows, centres[0].values));
    }
    multiply(slabs, rows.passes[0], keys_.scales(0),
             centres.empty() ? kZeros : centres[0].multiples, products, scores_, prefetch_);
    if (rows.has_fine_queries) {
      multiply(slabs, rows.passes[1], keys_.scales(0), nullptr, nullptr, scores_, prefetch_);
    }
    for (size_t index = 1; index < centres.size(); ++index) {
      store(products, products_with<false>(rows, centres[index].values));
      add_to_scores(rows, centres[index].multiples, products);
    }
    for (int span = 0; keys_.format.has_offsets && span < keys_.spans; ++span) {
      add_to_scores(rows, keys_.offsets(span), rows.query_sums + span * kIntegerRows);
    }
  }

  // A centre can be far larger than the rest of a key, so it meets the queries before their
  // rounding.
  template <bool kIsWidened>
  KVX_INLINE Floats products_with(const Bundle& rows, const std::byte* centre) {
    Floats dots[2][kIntegerRows] = {};
    const float* queries = rows.queries;
    for (int slab = 0; slab < keys_.slabs; ++slab, queries += kIntegerRows * kSlab) {
      prefetch_.fetch<1>();
      KVX_UNROLL
      for (int v = 0; v < kSlabVectors; ++v) {
        const Floats value = load_centre<kIsWidened>(centre, slab * kSlab + v * kLanes);
        KVX_UNROLL
        for (int row = 0; row < kIntegerRows; ++row) {
          dots[v % 2][row] =
              mul_add(load(queries + row * kSlab + v * kLanes), value, dots[v % 2][row]);
        }
      }
    }
    KVX_UNROLL
    for (int row = 0; row < kIntegerRows; ++row) dots[0][row] += dots[1][row];
    return sum_of_four(dots[0]);
  }

  [[gnu::noinline]] void hide(const Bundle& rows, Range tokens, Cover cover) {
    for (int row = 0; row < rows.count; ++row) {
      float* const scores = scores_ + row * kSlab;
      std::fill(scores + (tokens.end - tokens.begin), scores + kSlab, -INFINITY);
      if (cover == Cover::kSome)
        visibility.apply(query_row(rows.head, rows.row + row), tokens, scores, 1);
    }
  }

  // Makes the weights, and returns each row's total. If some score was too far above its reference,
  // `fits` becomes false and they mean nothing.
  template <int kRows>
  KVX_INLINE Floats exponentiate(const Bundle& rows, bool& fits) {
    constexpr int kAtOnce = std::min(kRows * kSlabVectors, kAccumulators / 2);
    Floats totals[kIntegerRows] = {};
    Floats greatest{};
    KVX_UNROLL
    for (int first = 0; first < kRows * kSlabVectors; first += kAtOnce) {
      Floats x[kAtOnce];
      KVX_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        x[i] = load(scores_ + (first + i) * kLanes) - rows.references[(first + i) / kSlabVectors];
        greatest = max(x[i], greatest);
      }
      exp_each(x);
      KVX_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        Floats& total = totals[(first + i) / kSlabVectors];
        total = (first + i) % kSlabVectors == 0 ? x[i] : total + x[i];
        store(weights_ + (first + i) * kLanes, x[i]);
      }
    }
    fits = !any(greatest > kHeadroom);
    return sum_of_four(totals);
  }

  // Makes the weights, and rounds them. The rows from the bundle's count up to kRows have no
  // effect.
  template <int kRows>
  [[gnu::noinline]] void weigh(Bundle& rows) {
    prefetch_.fetch<4>();
    for (int row = rows.count; row < kRows; ++row) std::fill_n(scores_ + row * kSlab, kSlab, 0.0f);
    Floats totals{};
    for (bool fits = false; !fits;) {
      totals = exponentiate<kRows>(rows, fits);
      if (!fits) [[unlikely]]
        raise(rows);
    }
    const unsigned refined = rows_to_refine(rows, totals);
    has_fine_weights_ = refined != 0;
    rows.totals += totals;
    prefetch_.fetch<4>();

    const std::span<const TileCentre> centres = values_.centres();
    for (size_t index = 0; index < centres.size(); ++index) {
      if (index > 0) add_centre(rows);
      Floats shares[kIntegerRows] = {};
      KVX_UNROLL
      for (int row = 0; row < kRows; ++row) shares[row] = weighted(row, centres[index].multiples);
      store(value_centre_.multiples, sum_of_four(shares));
      value_centre_.values = centres[index].values;
    }
    for (int span = 0; span < values_.spans; ++span) {
      Floats* const offsets = rows.offsets + span * kIntegerRows;
      value_loops_.round_weights[rows.count - 1](weights_, values_.scales(span), refined,
                                                 values_.zero, offsets, rounded_[span],
                                                 rounded_[values_.spans + span]);
      for (int row = 0; values_.format.has_offsets && row < kRows; ++row) {
        offsets[row] += weighted(row, values_.offsets(span));
      }
    }
  }

  // Returns a bit for each row whose weights need a fine pass. A tile's small weights may all round
  // the same way, beside one that outweighs them. That shows only if the tile also outweighs all
  // before it, and the values have a large common part.
  KVX_INLINE unsigned rows_to_refine(const Bundle& rows, Floats tile_totals) const {
    if (job.precision == Precision::kExact) return ~0u;
    const Ints dominates = tile_totals > rows.totals;
    if (job.values.is_centred() || !any(dominates)) return 0;
    unsigned refined = 0;
    for (int row = 0; row < rows.count; ++row) refined |= (dominates[row] & 1) << row;
    return refined;
  }

  // Brings each reference that a score is too far above up to the greatest.
  [[gnu::noinline]] void raise(Bundle& rows) const {
    for (int row = 0; row < rows.count; ++row) {
      Floats scores = splat(kLowestReference);
      for (int t = 0; t < kSlab; t += kLanes) scores = max(load(scores_ + row * kSlab + t), scores);
      const float greatest = fold_max(scores)[0];
      if (!(greatest - rows.references[row] > kHeadroom)) continue;
      const float shrink = exp(splat(rows.references[row] - greatest))[0];
      rows.references[row] = greatest;
      for (int lane = row; lane < kLanes; lane += kIntegerRows) rows.totals[lane] *= shrink;
      for (int slab = 0; slab < values_.slabs; ++slab) {
        float* const sums = rows.sums + (slab * kIntegerRows + row) * kSlab;
        for (int i = 0; i < kSlab; i += kLanes) store(sums + i, load(sums + i) * shrink);
      }
      for (int span = 0; span < values_.spans; ++span)
        rows.offsets[span * kIntegerRows + row] *= shrink;
    }
  }

  // The products of a row's weights with one number for each token, lane by lane.
  KVX_INLINE Floats weighted(int row, const float* numbers) const {
    Floats sums{};
    KVX_UNROLL
    for (int t = 0; t < kSlab; t += kLanes) {
      sums = mul_add(load(weights_ + row * kSlab + t), load(numbers + t), sums);
    }
    return sums;
  }

  KVX_INLINE void accumulate(const Bundle& rows) {
    auto multiply = value_loops_.multiply[rows.count - 1];
    Slabs slabs = values_.all_slabs();
    if (unpacked_values_.serves(rows.count)) {
      multiply = unpacked_loops_.multiply_values;
      slabs = unpacked_values_.slabs();
      value_centre_.values = unpacked_values_.centre();
    }
    const CentreTerm* const centre = values_.centres().empty() ? nullptr : &value_centre_;
    multiply(slabs, rounded_, centre, rows.sums, prefetch_);
    if (!has_fine_weights_) return;
    multiply(slabs, rounded_ + values_.spans, nullptr, rows.sums, prefetch_);
  }

  // The products add a tile's last centre to the sums, and this adds any other.
  [[gnu::noinline]] void add_centre(const Bundle& rows) const {
    for (int i = 0; i < values_.slabs * kSlab; i += kLanes) {
      const Floats values = to_floats(load_int8(value_centre_.values + i));
      for (int row = 0; row < rows.count; ++row) {
        float* const at = rows.sums + (i / kSlab * kIntegerRows + row) * kSlab + i % kSlab;
        store(at, mul_add(values, splat(value_centre_.multiples[row]), load(at)));
      }
    }
  }

  // The padding of the last slab lands past the values, and is then overwritten.
  void write(const Bundle& rows, float* partials) const {
    const float poison = fold_sum(rows.poison)[0];
    for (int row = 0; row < rows.count; ++row) {
      float* const result = partials + partial_offset(rows.head, rows.row + row);
      for (int slab = 0; slab < values_.slabs; ++slab) {
        const int span = values_.spans > 1 ? slab : 0;
        const float offset = fold_sum(rows.offsets[span * kIntegerRows + row])[0] + poison;
        const float* const sums = rows.sums + (slab * kIntegerRows + row) * kSlab;
        if (values_.is_in_order) {
          for (int i = 0; i < kSlab; i += kLanes)
            store(result + slab * kSlab + i, load(sums + i) + offset);
        } else {
          KVX_UNROLL
          for (int i = 0; i < kSlab; ++i)
            result[values_.channel_at(slab * kSlab + i)] = sums[i] + offset;
        }
      }
      std::fill(result + job.values.dim, result + partial.reference, 0.0f);
      result[partial.reference] = rows.references[row];
      result[partial.total] = rows.totals[row];
    }
  }

  // These two are [row][token].
  alignas(64) float scores_[kIntegerRows * kSlab];
  alignas(64) float weights_[kIntegerRows * kSlab];
  CentreTerm value_centre_;
  bool has_fine_weights_ = false;
  const KeyLoops& key_loops_;
  const ValueLoops& value_loops_;
  IntegerSide keys_;
  IntegerSide values_;
  TilePrefetch prefetch_;
  const int bundles_;  // of each head
  const UnpackedLoops& unpacked_loops_;
  UnpackedTile<false> unpacked_keys_;
  UnpackedTile<true> unpacked_values_;
  Bundle* const bundle_list_;
  RoundedWeights* const rounded_;  // [pass][span]
};

}  // namespace kvx::KVX_ISA
