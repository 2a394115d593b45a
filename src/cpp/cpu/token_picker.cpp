#include "cpu/token_picker.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>

#include "base/threads.h"

namespace kvx::cpu {
namespace {

constexpr int64_t kWaveBytes = 4 << 20;
// Parts change the rounding, so their size depends on nothing but the sequence.
constexpr int64_t kLeastPartTiles = 32;
constexpr int64_t kUsualParts = 16;
// Multiply-adds that pay for waking one more thread.
constexpr int64_t kProductsPerThread = 1 << 19;

int row_words(const SketchLayout& sketches) {
  return static_cast<int>(round_up(sketches.strips, 2) * kStripTokens / 2);
}

int64_t count_tiles(const SketchJob& job) {
  const SketchLayout& sketches = job.summaries.sketches;
  return job.segment.end / sketches.block_size * sketches.tiles;
}

float log_add(float a, float b) {
  const float greater = std::max(a, b);
  return greater + std::log1p(std::exp(std::min(a, b) - greater));
}

}  // namespace

int64_t TokenPicker::most_heads(const SketchJob& job) {
  const int64_t row_bytes = count_tiles(job) * row_words(job.summaries.sketches) * sizeof(uint32_t);
  return std::max<int64_t>(kWaveBytes / (row_bytes * job.attention.heads_per_kv_head()), 1);
}

std::span<const TokenPicker::Part> TokenPicker::parts_of(int place) const {
  const size_t each = parts_.size() / estimates_.size();
  return std::span(parts_).subspan(place * each, each);
}

void TokenPicker::make_parts(int heads, std::span<const Range> candidates) {
  const int64_t tiles = job_->summaries.sketches.tiles;
  const int64_t part_tiles = std::max(kLeastPartTiles, ceil_div(count_tiles(*job_), kUsualParts));
  parts_.clear();
  parts_.reserve(heads * (kUsualParts + candidates.size()));
  for (int place = 0; place < heads; ++place) {
    for (const Range blocks : candidates) {
      const int64_t end = blocks.end * tiles;
      for (int64_t tile = blocks.begin * tiles; tile < end; tile += part_tiles) {
        parts_.push_back({place, {tile, std::min(tile + part_tiles, end)}});
      }
    }
  }
}

void TokenPicker::take_memory(std::span<const int> heads) {
  const SketchLayout& sketches = job_->summaries.sketches;
  const Estimates shape{.rows = job_->attention.heads_per_kv_head(),
                        .row_words = row_words(sketches)};
  const int padded_rows = shape.bundles() * kSketchRows;
  const int64_t tiles = count_tiles(*job_);
  const auto lay_out = [&](Arena arena) {
    estimates_.assign(heads.size(), shape);
    for (size_t place = 0; place < heads.size(); ++place) {
      Estimates& estimates = estimates_[place];
      estimates.head = heads[place];
      estimates.states = arena.take<TileState>(tiles);
      estimates.tile_estimates = arena.take<TileEstimate>(tiles * shape.bundles());
      estimates.weights = arena.take<uint32_t>(tiles * shape.rows * shape.row_words);
      estimates.normalizers = arena.take(padded_rows);
      estimates.picks = arena.take<uint64_t>(tiles);
    }
    for (Part& part : parts_) part.results = arena.take(padded_rows * tail_floats(sketches));
    return arena.used();
  };
  memory_.reserve_for_growth(lay_out(Arena(nullptr)));
  lay_out(Arena(memory_.data()));
}

void TokenPicker::estimate(const SketchJob& job, std::span<const int> heads,
                           std::span<const Range> candidates, const float* known_lse) {
  job_ = &job;
  make_parts(static_cast<int>(heads.size()), candidates);
  take_memory(heads);
  const int64_t rows = std::ssize(heads) * job.attention.heads_per_kv_head();
  const int64_t products = rows * job.segment.end * job.attention.keys.dim;
  threads_ = threads_for(std::min<int64_t>(products / kProductsPerThread, std::ssize(parts_)));
  const int64_t floats = kernels_->estimate(task_of(parts_[0]), nullptr, nullptr);
  scratch_.reserve(threads_ * floats);
  parallel_for(std::ssize(parts_), threads_, [&](int64_t index, int worker) {
    const Part& part = parts_[index];
    kernels_->estimate(task_of(part), scratch_.data() + worker * floats, part.results);
  });
  for (int place = 0; place < std::ssize(heads); ++place) set_normalizers(place, known_lse);
}

void TokenPicker::set_normalizers(int place, const float* known_lse) const {
  const Estimates& estimates = estimates_[place];
  // The rows that pad the last bundle get no share of anything.
  std::fill_n(estimates.normalizers, estimates.bundles() * kSketchRows, FLT_MAX);
  for (int row = 0; row < estimates.rows; ++row) {
    // A known part that is NaN makes the result so, whatever is picked.
    float lse = std::max(-FLT_MAX, known_lse[estimates.head * estimates.rows + row]);
    for (const Part& part : parts_of(place)) lse = log_add(lse, part.results[row]);
    estimates.normalizers[row] = std::min(FLT_MAX, lse);
  }
}

// Returns the greatest bar, up to the given one, that pick_tokens tokens are over.
float TokenPicker::lowered_bar(int place, float bar) {
  const Estimates& estimates = estimates_[place];
  const int64_t wanted = job_->rule.pick_tokens;
  const float log_bar = std::log(bar);
  int64_t tiles_over = 0;
  rated_tiles_.clear();
  rated_tiles_.reserve(std::bit_ceil<uint64_t>(count_tiles(*job_)));
  for (const Part& part : parts_of(place)) {
    for (int64_t tile = part.tiles.begin; tile < part.tiles.end; ++tile) {
      if (tiles_over >= wanted) return bar;
      if (estimates.states[tile].is_hidden) continue;
      float best = -FLT_MAX;
      for (int row = 0; row < estimates.rows; ++row) {
        const TileEstimate& estimate = estimates.of_tile(tile)[row / kSketchRows];
        best = std::max(best, estimate.greatest[row % kSketchRows] - estimates.normalizers[row]);
      }
      tiles_over += best > log_bar;
      rated_tiles_.push_back({best, static_cast<int32_t>(tile)});
    }
  }

  // The best token that is not wanted sets the bar, and is in one of the best tiles.
  const size_t kept = wanted + 1;
  const std::span best_tiles = std::span(rated_tiles_).first(std::min(kept, rated_tiles_.size()));
  std::ranges::partial_sort(rated_tiles_, rated_tiles_.begin() + best_tiles.size(), std::greater(),
                            &RatedTile::log_rating);
  best_ratings_.assign(kept, 0.0f);  // a heap, with the least in front
  for (const RatedTile& rated : best_tiles) {
    float ratings[kSketchTokens];
    kernels_->rate_tokens(estimates, rated.tile, ratings);
    for (const float rating : ratings) {
      if (!(rating > best_ratings_.front())) continue;
      std::ranges::pop_heap(best_ratings_, std::greater());
      best_ratings_.back() = rating;
      std::ranges::push_heap(best_ratings_, std::greater());
    }
    if (best_ratings_.front() >= bar) return bar;
  }
  return best_ratings_.front();
}

void TokenPicker::pick(float bar) {
  bars_.resize(estimates_.size());
  for (int place = 0; place < std::ssize(bars_); ++place) bars_[place] = lowered_bar(place, bar);
  parallel_for(std::ssize(parts_), threads_, [&](int64_t index, int) {
    Part& part = parts_[index];
    const Estimates& estimates = estimates_[part.place];
    kernels_->pick(task_of(part), bars_[part.place], part.results);
    int64_t picks = 0;
    bool has_terms = false;
    for (int64_t tile = part.tiles.begin; tile < part.tiles.end; ++tile) {
      picks += std::popcount(estimates.picks[tile]);
      has_terms |= estimates.states[tile].has_terms && estimates.picks[tile] != 0;
    }
    part.picks = picks;
    part.has_terms = has_terms;
  });
}

int64_t TokenPicker::count_picks(int place) const {
  int64_t picks = 0;
  for (const Part& part : parts_of(place)) picks += part.picks;
  return picks;
}

bool TokenPicker::has_terms(int place) const {
  return std::ranges::any_of(parts_of(place), &Part::has_terms);
}

float TokenPicker::read_tail(int place, int row, float* weighted_values) const {
  const SketchLayout& sketches = job_->summaries.sketches;
  const int dim = job_->attention.values.dim;
  std::fill_n(weighted_values, dim, 0.0f);
  float total = 0;
  for (const Part& part : parts_of(place)) {
    const float* const tail = part.results + row * tail_floats(sketches);
    for (int i = 0; i < dim; ++i) weighted_values[i] += tail[i];
    total += tail[sketches.value_width];
  }
  if (job_->attention.values.rotated) {
    kernels_->rotate(reinterpret_cast<std::byte*>(weighted_values), kFloat32, 1, dim);
  }
  return total;
}

void TokenPicker::list_picks(std::span<const Lists> lists) const {
  parallel_for(std::ssize(parts_), threads_, [&](int64_t index, int) {
    const Part& part = parts_[index];
    Lists own = lists[part.place];
    if (!own.slots) return;
    for (const Part* earlier = parts_of(part.place).data(); earlier != &part; ++earlier) {
      own.slots += earlier->picks;
      if (own.indices) own.indices += earlier->picks;
    }
    list_part(part, own);
  });
}

void TokenPicker::list_part(const Part& part, Lists lists) const {
  const SketchLayout& sketches = job_->summaries.sketches;
  const uint64_t* const all_picks = estimates_[part.place].picks;
  for (int64_t tile = part.tiles.begin; tile < part.tiles.end; ++tile) {
    uint64_t picks = all_picks[tile];
    if (picks == 0) continue;
    const int entry = static_cast<int>(tile) / sketches.tiles;
    const int offset = static_cast<int>(tile) % sketches.tiles * kSketchTokens;
    const int32_t first_slot = job_->segment.blocks[entry] * sketches.block_size + offset;
    const int32_t first_index = entry * sketches.block_size + offset;
    for (; picks != 0; picks &= picks - 1) {
      const int token = std::countr_zero(picks);
      *lists.slots++ = first_slot + token;
      if (lists.indices) *lists.indices++ = first_index + token;
    }
  }
}

}  // namespace kvx::cpu
