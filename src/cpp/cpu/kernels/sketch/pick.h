// Picks tokens by their estimated weights, and sums up the tails.
#pragma once

#include "cpu/kernels/sketch/tiles.h"

namespace kvx::KVX_ISA {

// Each of a bundle's rows' greatest share of its softmax in a tile. The weight of that token is 1.
KVX_INLINE Floats best_shares(const cpu::Estimates& estimates, int64_t tile, int bundle) {
  // A normalizer that the stored keys gave may lie far below an estimate.
  constexpr float kGreatestExponent = 60;
  const Floats below = load_rows(estimates.normalizers + bundle * kSketchRows) -
                       load_rows(estimates.of_tile(tile)[bundle].greatest);
  return exp(-max(below, splat(-kGreatestExponent)));
}

// Writes the greatest share in any row, its *rating*, for each token of a tile that is not hidden.
inline void rate_tokens(const cpu::Estimates& estimates, int64_t tile, float* ratings) {
  std::fill_n(ratings, kSketchTokens, 0.0f);
  for (int row = 0; row < estimates.rows; ++row) {
    const float share = best_shares(estimates, tile, row / kSketchRows)[row % kSketchRows];
    for (int word = 0; word < estimates.row_words; word += kLanes) {
      const Bits joined = load<Bits>(estimates.weights_of(tile, row) + word);
      float* const first = ratings + word + word / kRunWords * kRunWords;
      float* const second = first + kRunWords;
      store(first, max(first_weights(joined) * share, load(first)));
      store(second, max(second_weights(joined) * share, load(second)));
    }
  }
}

// It takes a batch of tiles through one short loop after the other, as the CPU can overlap the
// turns of such a loop.
class PickKernel {
 public:
  // It picks the tokens whose rating is over `bar`, and writes each row's tail.
  PickKernel(const cpu::SketchTask& task, float bar, float* tails)
      : task_(task),
        estimates_(task.estimates),
        layout_(task.job.summaries.sketches),
        bundles_(estimates_.bundles()),
        bar_(bar),
        tails_(tails) {}

  void run() {
    std::fill_n(tails_, bundles_ * kSketchRows * cpu::tail_floats(layout_), 0.0f);
    SketchWalk walk(task_);
    for (int64_t first = task_.begin; first < task_.end; first += kBatchTiles) {
      const int count = static_cast<int>(std::min<int64_t>(kBatchTiles, task_.end - first));
      for (int i = 0; i < count; ++i) set_best_shares(first + i);
      for (int i = 0; i < count; ++i, walk.advance()) {
        means_[i] = walk.sketch() + layout_.mean_value_at();
        prefetch(means_[i], layout_.value_width + 1);
        const uint64_t all_tokens = ~uint64_t{0} >> (64 - walk.count());
        estimates_.picks[first + i] = pick_in(first + i) & all_tokens;
      }
      for (int bundle = 0; bundle < bundles_; ++bundle) add_to_tails(first, count, bundle);
    }
  }

 private:
  static constexpr int kBatchTiles = 32;
  static constexpr int kRunVectors = kRunWords / kLanes;
  static constexpr int kMostRuns = kSketchTokens / 2 / kRunWords;

  KVX_INLINE void set_best_shares(int64_t tile) const {
    for (int bundle = 0; bundle < bundles_; ++bundle) {
      store_rows(estimates_.of_tile(tile)[bundle].shares, best_shares(estimates_, tile, bundle));
    }
  }

  // Returns a tile's picks, and replaces its best shares with those of its tail.
  KVX_INLINE uint64_t pick_in(int64_t tile) const {
    const std::span bundles(estimates_.of_tile(tile), bundles_);
    const cpu::TileState state = estimates_.states[tile];
    if (state.is_hidden || state.is_read_whole) {
      for (cpu::TileEstimate& estimate : bundles) store_rows(estimate.shares, Floats{});
      return state.is_hidden ? 0 : ~uint64_t{0};
    }
    Ints has_picks{};
    for (const cpu::TileEstimate& estimate : bundles)
      has_picks |= load_rows(estimate.shares) > bar_;
    if (!any(has_picks)) {
      for (cpu::TileEstimate& estimate : bundles) {
        store_rows(estimate.shares, load_rows(estimate.shares) * load_rows(estimate.totals));
      }
      return 0;
    }
    return estimates_.row_words > kRunWords ? split<kMostRuns * kRunVectors>(tile)
                                            : split<kRunVectors>(tile);
  }

  // The same for a tile with picks, whose rows have so many vectors of weights.
  template <int kVectors>
  KVX_INLINE uint64_t split(int64_t tile) const {
    Shorts picked[kVectors] = {};
    for (int bundle = 0; bundle < bundles_; ++bundle) mark_picks(tile, bundle, picked);
    for (int bundle = 0; bundle < bundles_; ++bundle) {
      float* const shares = estimates_.of_tile(tile)[bundle].shares;
      store_rows(shares, load_rows(shares) * unpicked_totals(tile, bundle, picked));
    }
    const Bits lane_bits = (Bits{} + 0x10001) << (Bits)truncate(VectorGroup::lane_numbers());
    uint64_t picks = 0;
    KVX_UNROLL
    for (int run = 0; run < kVectors / kRunVectors; ++run) {
      Bits bits{};
      KVX_UNROLL
      for (int v = 0; v < kRunVectors; ++v)
        bits |= (Bits)picked[run * kRunVectors + v] & lane_bits << v * kLanes;
      picks |= uint64_t{static_cast<uint32_t>(fold_sum((Ints)bits)[0])} << 32 * run;
    }
    return picks;
  }

  int rows_in(int bundle) const {
    return std::min(kSketchRows, estimates_.rows - bundle * kSketchRows);
  }

  // Positive floats are in the order of their bits, so the weights are compared as they are stored.
  template <int kVectors>
  KVX_INLINE void mark_picks(int64_t tile, int bundle, Shorts (&picked)[kVectors]) const {
    const Floats shares = load_rows(estimates_.of_tile(tile)[bundle].shares);
    // The margin keeps rounding from picking the tokens that have set the bar.
    const Floats bars = shares > bar_ ? bar_ * 1.00001f / shares : splat(1);
    uint32_t joined_bars[kLanes];
    store(joined_bars, join_weights(bars, bars));
    const uint32_t* weights = estimates_.weights_of(tile, bundle * kSketchRows);
    for (int row = 0; row < rows_in(bundle); ++row, weights += kVectors * kLanes) {
      const auto bar = (Shorts)(Bits{} + joined_bars[row]);
      KVX_UNROLL
      for (int v = 0; v < kVectors; ++v) picked[v] |= load<Shorts>(weights + v * kLanes) > bar;
    }
  }

  template <int kVectors>
  KVX_INLINE Floats unpicked_totals(int64_t tile, int bundle,
                                    const Shorts (&picked)[kVectors]) const {
    const uint32_t* weights = estimates_.weights_of(tile, bundle * kSketchRows);
    Floats totals[kSketchRows] = {};
    KVX_UNROLL
    for (int row = 0; row < kSketchRows; ++row, weights += kVectors * kLanes) {
      if (row >= rows_in(bundle)) break;
      KVX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Bits joined = load<Bits>(weights + v * kLanes) & ~(Bits)picked[v];
        const Floats both = first_weights(joined) + second_weights(joined);
        totals[row] = v == 0 ? both : totals[row] + both;
      }
    }
    return sum_of_four(totals);
  }

  // Adds the mean values of a batch's tiles, each times the share of its tail.
  void add_to_tails(int64_t first, int count, int bundle) const {
    const int width = layout_.value_width;
    const int stride = cpu::tail_floats(layout_);
    float* const tails = tails_ + bundle * kSketchRows * stride;
    float factors[kBatchTiles][kSketchRows];
    const std::byte* means[kBatchTiles];
    int counted = 0;
    Floats total{};
    for (int i = 0; i < count; ++i) {
      // Smaller shares count for nothing, and their products could be subnormal and slow.
      const Floats any_shares = load_rows(estimates_.of_tile(first + i)[bundle].shares);
      const Floats shares = any_shares > 1e-20f ? any_shares : Floats{};
      total += shares;
      store_rows(factors[counted], shares * load<SketchHeader>(means_[i] + width).value_scale);
      means[counted] = means_[i];
      counted += any(shares > 0);
    }
    for (int row = 0; row < kSketchRows; ++row) tails[row * stride + width] += total[row];

    for (int channel = 0; channel < width; channel += 2 * kLanes) {
      Floats sums[kSketchRows][2] = {};
      for (int i = 0; i < counted; ++i) {
        const Floats values[] = {to_floats(load_int8(means[i] + channel)),
                                 to_floats(load_int8(means[i] + channel + kLanes))};
        KVX_UNROLL
        for (int j = 0; j < 2 * kSketchRows; ++j) {
          sums[j / 2][j % 2] = mul_add(values[j % 2], splat(factors[i][j / 2]), sums[j / 2][j % 2]);
        }
      }
      KVX_UNROLL
      for (int j = 0; j < 2 * kSketchRows; ++j) {
        float* const at = tails + j / 2 * stride + channel + j % 2 * kLanes;
        store(at, load(at) + sums[j / 2][j % 2]);
      }
    }
  }

  const std::byte* means_[kBatchTiles];
  const cpu::SketchTask& task_;
  const cpu::Estimates estimates_;
  const SketchLayout layout_;
  const int bundles_;
  const float bar_;
  float* const tails_;
};

inline void pick(const cpu::SketchTask& task, float bar, float* tails) {
  PickKernel(task, bar, tails).run();
}

}  // namespace kvx::KVX_ISA
