// Attention for a few rows a head. It is bound by memory: each stored byte is read once, and is
// used from the registers by all the rows of a bundle.
#pragma once

#include "cpu/kernels/tile.h"

namespace kvx::KVX_ISA {

// The tile of a pool that is being used, and the one after it.
class TileStream {
 public:
  TileStream(const Pool& pool, const cpu::Task& task)
      : pool_(pool),
        task_(task),
        walk_(pool, task.segment->blocks, task.begin),
        row_bytes_(static_cast<int>(info(pool.format).row_bytes(pool.dim))) {}

  // The tile that was ahead becomes current, and the next `count` tokens are ahead.
  void advance(int count) {
    std::swap(current_, ahead_);
    ahead_count_ = count;
    ahead_token_ = ahead_head_ = 0;
    if (count == 0) return;
    for (int t = 0; t < count; ++t, walk_.advance()) {
      ahead_->slots[t] = walk_.codes() + task_.first_head * pool_.head_stride;
      if (!pool_.scales) continue;
      ahead_->scales[t] = walk_.scales() + task_.first_head;
      prefetch(reinterpret_cast<const std::byte*>(ahead_->scales[t]), task_.heads * sizeof(float));
    }
    for (int t = count; t < kTile; ++t) {
      ahead_->slots[t] = ahead_->slots[count - 1];
      ahead_->scales[t] = ahead_->scales[count - 1];
    }
  }

  // One head of the current tile. With `fetch`, also that head's share of the tile ahead, which
  // goes in the order of addresses.
  TileRows rows(int head, bool fetch) {
    if (!fetch || ahead_count_ == 0) {
      return {current_->slots, head * pool_.head_stride, current_->slots, 0};
    }
    if (getenv_mode == 1) {
      for (int t = 0; t < kTile; ++t) fetched_[t] = ahead_->slots[t] + head * pool_.head_stride;
    } else
    for (const std::byte*& row : fetched_) {
      row = ahead_->slots[ahead_token_] + ahead_head_ * pool_.head_stride;
      if (++ahead_head_ < task_.heads) continue;
      ahead_head_ = 0;
      ++ahead_token_;
    }
    return {current_->slots, head * pool_.head_stride, fetched_, row_bytes_};
  }

  // Writes each token's scale `copies` times, as scores are laid out. Overruns by a vector.
  void spread_scales(int head, int copies, float* scales) const {
    for (int t = 0; t < kTile; ++t) store(scales + t * copies, splat(current_->scales[t][head]));
  }

 private:
  struct Tile {
    const std::byte* slots[kTile];
    const float* scales[kTile];
  };

  const Pool& pool_;
  const cpu::Task& task_;
  SlotWalk walk_;
  const int row_bytes_;
  Tile tiles_[2] = {};
  Tile *current_ = tiles_, *ahead_ = tiles_ + 1;
  int ahead_count_ = 0, ahead_token_ = 0, ahead_head_ = 0;
  const std::byte* fetched_[kTile];
  int getenv_mode = getenv("PF") ? atoi(getenv("PF")) : 0;
};

class DecodeKernel : TaskView {
 public:
  // Past this many rows, decoding each token once for all of them is faster.
  static constexpr int kMostRows = 12;

  static bool suits(const AttendJob& job, const Segment& segment) {
    return segment.count * job.group() <= kMostRows &&
           job.keys.dim >= tile_codec(job.keys).values &&
           job.values.dim >= tile_codec(job.values).values;
  }

  DecodeKernel(const AttendJob& job_, const cpu::Task& task_, Arena& arena)
      : TaskView(job_, task_),
        key_codec_(tile_codec(job.keys)),
        value_codec_(tile_codec(job.values)),
        key_groups_(job.keys, key_codec_.values, key_codec_.bytes),
        value_groups_(job.values, value_codec_.values, value_codec_.bytes),
        bundles_(static_cast<int>(ceil_div(task.rows, kBundle))),
        query_floats_(std::min(task.rows, kBundle) * padded(job.keys.dim)),
        sum_floats_(std::min(task.rows, kBundle) * padded(job.values.dim)),
        queries_(arena.take(int64_t{task.heads} * bundles_ * query_floats_)),
        sums_(arena.take(int64_t{task.heads} * bundles_ * sum_floats_)),
        states_(reinterpret_cast<State*>(arena.take(task.heads * bundles_ * 3 * kLanes))) {}

  // Returns whether any token was hidden from some of the rows that read it.
  bool run(float* partials) {
    const int64_t end = std::max(visible_end(), task.begin);
    const auto tokens_from = [end](int64_t token) {
      return static_cast<int>(std::clamp<int64_t>(end - token, 0, kTile));
    };
    TileStream keys(job.keys, task), values(job.values, task);
    keys.advance(tokens_from(task.begin));
    values.advance(tokens_from(task.begin));
    for (int head = 0; head < task.heads; ++head) {
      for (int row = 0; row < task.rows; row += kBundle) start(bundle(head, row));
    }

    bool masked = false;
    const Range all_queries = queries(0, task.rows), all_heads = query_heads(0, task.heads);
    for (int64_t token = task.begin; token < end; token += kTile) {
      keys.advance(tokens_from(token + kTile));
      values.advance(tokens_from(token + kTile));
      const Range tokens{token, token + tokens_from(token)};
      const Cover cover = visibility.cover(all_queries, all_heads, tokens);
      if (cover == Cover::kNone) continue;
      masked |= cover == Cover::kSome;
      for (int head = 0; head < task.heads; ++head) {
        for (int row = 0; row < task.rows; row += kBundle) {
          const Bundle rows = bundle(head, row);
          if (rows.count == 1) {
            step<1>(rows, keys, values, tokens, cover);
          } else if (rows.count == 2) {
            step<2>(rows, keys, values, tokens, cover);
          } else {
            step<4>(rows, keys, values, tokens, cover);
          }
        }
      }
    }

    for (int head = 0; head < task.heads; ++head) {
      for (int row = 0; row < task.rows; row += kBundle) write(bundle(head, row), partials);
    }
    return masked;
  }

 private:
  // Lane i of each belongs to row i % padded_rows(count), as in the scores.
  struct State {
    Floats reference, total, query_scale;
  };
  struct Bundle {
    int head, row, count;
    float* queries;
    float* sums;
    State& state;
  };

  KVX_INLINE Bundle bundle(int head, int row) const {
    const int64_t index = head * bundles_ + row / kBundle;
    return {head, row, std::min(kBundle, task.rows - row), queries_ + index * query_floats_,
            sums_ + index * sum_floats_, states_[index]};
  }

  void start(const Bundle& rows) const {
    std::fill_n(rows.sums, sum_floats_, 0.0f);
    rows.state = {splat(kLowestReference), Floats{}, Floats{}};
    const int size = key_groups_.values, overlap = key_groups_.count * size - job.keys.dim;
    RowBuffer buffer;
    float* const query = buffer.values;
    for (int row = 0; row < rows.count; ++row) {
      read_query(rows.head, rows.row + row, query);
      if (overlap > 0) {
        float* const last = query + (key_groups_.count - 1) * size;
        std::memmove(last + overlap, last, (size - overlap) * sizeof(float));
        std::fill_n(last, overlap, 0.0f);
      }
      // 16 bits a query leave an error 256 times below that of 8-bit keys.
      const float scale =
          key_codec_.uses_shorts ? greatest_magnitude(query, padded(job.keys.dim)) / INT16_MAX : 1;
      for (int lane = row; lane < kLanes; lane += padded_rows(rows.count)) {
        rows.state.query_scale[lane] = scale * key_codec_.unit;
      }
      for (int group = 0; group < key_groups_.count; ++group) {
        for (int i = 0; i < size; i += kLanes) {
          const Floats x = load(query + group * size + i);
          const int place = (group * rows.count + row) * size + i;
          if (key_codec_.uses_shorts) {
            const Ints code = round_to_even(clamp(x / scale, -INT16_MAX, INT16_MAX));
            store(reinterpret_cast<int16_t*>(rows.queries) + place,
                  __builtin_convertvector(code, Halves));
          } else {
            store(rows.queries + place, x);
          }
        }
      }
    }
  }

  template <int kPadded>
  KVX_INLINE void step(const Bundle& rows, TileStream& keys, TileStream& values, Range tokens,
                       Cover cover) const {
    constexpr int kScores = kTile * kPadded;
    const int count = static_cast<int>(tokens.end - tokens.begin);
    alignas(64) float scores[kScores + kLanes], key_scales[kScores + kLanes],
        value_scales[kScores + kLanes];
    const bool keys_scaled = job.keys.scales, values_scaled = job.values.scales;
    if (keys_scaled) keys.spread_scales(rows.head, kPadded, key_scales);
    if (values_scaled) values.spread_scales(rows.head, kPadded, value_scales);
    store(scores + kScores, Floats{});
    State& state = rows.state;

    key_codec_.score[rows.count - 1](keys.rows(rows.head, rows.row == 0), key_groups_, rows.queries,
                                     scores);
    if (keys_scaled || key_codec_.uses_shorts) {
      for (int i = 0; i < kScores; i += kLanes) {
        Floats score = load(scores + i) * state.query_scale;
        if (keys_scaled) score *= load(key_scales + i);
        store(scores + i, score);
      }
    }
    if (job.softcap > 0) cap_scores(scores, kScores, job.softcap);
    if (count < kTile) std::fill(scores + count * kPadded, scores + kScores, -INFINITY);
    for (int row = rows.row; cover == Cover::kSome && row < rows.row + rows.count; ++row) {
      visibility.apply(query(row), query_head(rows.head, row), tokens, scores + row - rows.row,
                       kPadded);
    }

    Floats greatest = state.reference;
    for (int i = 0; i < kScores; i += kLanes) greatest = max(load(scores + i), greatest);
    if (any(greatest - state.reference > kHeadroom)) raise(rows, fold_max<kPadded>(greatest));
    const Floats reference = state.reference;
    Floats total = state.total;
    for (int i = 0; i < kScores; i += kLanes) {
      const Floats weight = exp(load(scores + i) - reference);
      total += weight;
      store(scores + i, values_scaled ? weight * load(value_scales + i) : weight);
    }
    state.total = total;
    value_codec_.accumulate[rows.count - 1](values.rows(rows.head, rows.row == 0), value_groups_,
                                            count, scores, rows.sums);
  }

  void raise(const Bundle& rows, Floats reference) const {
    const Floats shrink = exp(rows.state.reference - reference);
    rows.state.reference = reference;
    rows.state.total *= shrink;
    float* sums = rows.sums;
    for (int group = 0; group < value_groups_.count; ++group) {
      for (int row = 0; row < rows.count; ++row) {
        for (int i = 0; i < value_groups_.values; i += kLanes, sums += kLanes) {
          store(sums, load(sums) * shrink[row]);
        }
      }
    }
  }

  void write(const Bundle& rows, float* partials) const {
    const int size = value_groups_.values;
    for (int row = 0; row < rows.count; ++row) {
      float* const result = partials + partial_offset(rows.head, rows.row + row);
      std::fill(result + job.values.dim, result + partial.reference, 0.0f);
      for (int group = 0; group < value_groups_.count; ++group) {
        const float* const sums = rows.sums + (group * rows.count + row) * size;
        for (int i = 0; i < size; i += kLanes) {
          store(result + value_groups_.first_value(group) + i, load(sums + i) * value_codec_.unit);
        }
      }
      float total = 0;
      for (int lane = row; lane < kLanes; lane += padded_rows(rows.count)) {
        total += rows.state.total[lane];
      }
      result[partial.reference] = rows.state.reference[row];
      result[partial.total] = total;
    }
  }

  const TileCodec &key_codec_, &value_codec_;
  const Groups key_groups_, value_groups_;
  const int bundles_, query_floats_, sum_floats_;
  float* const queries_;
  float* const sums_;
  State* const states_;
};

}  // namespace kvx::KVX_ISA
