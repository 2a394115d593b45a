// Attention for a few rows a head. It is bound by memory: each stored byte is read once, and is
// used from the registers by all the rows of a bundle.
#pragma once

#include "cpu/kernels/tile.h"

namespace kvx::KVX_ISA {

class DecodeKernel : TaskView {
 public:
  // Past this many rows, decoding each token once for all of them is faster.
  static constexpr int kMostRows = 12;

  static bool suits(const AttendJob& job, const Segment& segment) {
    return job.rows(segment) <= kMostRows && tile_codec(job.keys).reads(job.keys.dim) &&
           tile_codec(job.values).reads(job.values.dim);
  }

  DecodeKernel(const AttendJob& job_, const cpu::Task& task_, const TileCodec& key_codec,
               const TileCodec& value_codec, Arena& arena)
      : TaskView(job_, task_),
        key_codec_(key_codec),
        value_codec_(value_codec),
        key_groups_(job.keys, key_codec_.values, key_codec_.bytes),
        value_groups_(job.values, value_codec_.values, value_codec_.bytes),
        bundles_(static_cast<int>(ceil_div(task.rows, kBundle))),
        query_floats_(bundle_floats(key_codec_, key_groups_)),
        sum_floats_(bundle_floats(value_codec_, value_groups_)),
        queries_(arena.take(int64_t{task.heads} * bundles_ * query_floats_)),
        sums_(arena.take(int64_t{task.heads} * bundles_ * sum_floats_)),
        states_(arena.take<State>(task.heads * bundles_)),
        scattered_(job, task, kTile, arena) {}

  // Returns whether any token was hidden from some of the rows that read it.
  bool run(float* partials) {
    const std::array<Range, 2> runs = visible_runs(kTile);
    start_all(runs[0].begin < runs[0].end ? runs[0] : runs[1]);
    bool masked = false;
    for (const Range run : runs) {
      for (int64_t begin = run.begin; begin < run.end; begin += kStretchTokens) {
        if (is_requested(task.interruption)) return false;
        masked |= run_tokens(begin, std::min(begin + kStretchTokens, run.end));
      }
    }
    for_bundles([&](const Bundle& rows) { write(rows, partials); });
    return masked;
  }

 private:
  // The kernel can be stopped between two stretches. Its loop over the tiles has no time to ask.
  static constexpr int64_t kStretchTokens = 1024 * kTile;

  int bundle_floats(const TileCodec& codec, const Groups& groups) const {
    return groups.count *
           (std::min(task.rows, kBundle) * groups.values + codec.sums_offsets * kLanes);
  }
  // Which of a group's values the kernels keep in this place.
  static int value_at(const TileCodec& codec, int place) {
    return codec.interleaves ? place % 16 * 2 + place / 16 : place;
  }

  // Prepares all bundles, and meanwhile prefetches the first tile, as no tile before it can.
  void start_all(Range first) {
    TileStream keys(job.keys, task, first.begin), values(job.values, task, first.begin);
    Lookahead lookahead(job, task.heads, task.heads * task.rows, scattered_);
    if (first.end - first.begin >= kTile) {
      keys.advance(kTile);
      values.advance(kTile);
      lookahead.aim({first.begin, first.begin + kTile}, keys.ahead(), values.ahead());
    }
    for_bundles([&](const Bundle& rows) { start(rows, lookahead); });
  }

  bool run_tokens(int64_t begin, int64_t end) {
    const auto tokens_from = [end](int64_t token) {
      return static_cast<int>(std::clamp<int64_t>(end - token, 0, kTile));
    };
    TileStream keys(job.keys, task, begin), values(job.values, task, begin);
    keys.advance(tokens_from(begin));
    values.advance(tokens_from(begin));
    Lookahead lookahead(
        job, task.heads,
        int64_t{task.heads} * bundles_ * kTile * (key_groups_.count + 1 + value_groups_.count),
        scattered_);
    bool masked = false;
    const Range all_queries = queries(0, task.rows);
    const Range all_heads = query_heads(0, task.heads);
    for (int64_t token = begin; token < end; token += kTile) {
      keys.advance(tokens_from(token + kTile));
      values.advance(tokens_from(token + kTile));
      if (tokens_from(token + kTile) > 0) {
        lookahead.aim({token + kTile, token + 2 * kTile}, keys.ahead(), values.ahead());
      } else {
        lookahead.stop();
      }
      const Range tokens{token, token + tokens_from(token)};
      const Cover cover = visibility.cover(all_queries, all_heads, tokens);
      if (cover == Cover::kNone) continue;
      masked |= cover == Cover::kSome || tokens.end - tokens.begin < kTile;
      // A tile takes three passes, so that one bundle's latencies hide behind the next one's work.
      for_bundles([&](const Bundle& rows) {
        key_codec_.score[rows.count - 1](keys.current(), rows.head * job.keys.head_stride,
                                         key_groups_, rows.queries, rows.state.scores, lookahead);
      });
      for_bundles([&](const Bundle& rows) {
        lookahead.pace(kTile);
        if (rows.count == 1) return weigh<1>(rows, keys.current(), values.current(), tokens, cover);
        if (rows.count == 2) return weigh<2>(rows, keys.current(), values.current(), tokens, cover);
        weigh<4>(rows, keys.current(), values.current(), tokens, cover);
      });
      for_bundles([&](const Bundle& rows) {
        value_codec_.accumulate[rows.count - 1](values.current(),
                                                rows.head * job.values.head_stride, value_groups_,
                                                rows.state.scores, rows.sums, lookahead);
      });
    }
    return masked;
  }

  // Lane i of each belongs to row i % padded_rows(count), as in the scores.
  struct State {
    Floats reference, total, query_scale;
    float scores[kTile * kBundle + kLanes];  // of the current tile; then its weights
  };
  // Up to kBundle rows of one head, which meet each stored value together.
  struct Bundle {
    int head, row, count;
    float* queries;
    float* sums;
    State& state;
  };

  template <class Body>
  KVX_INLINE void for_bundles(const Body& body) const {
    int64_t index = 0;
    for (int head = 0; head < task.heads; ++head) {
      for (int row = 0; row < task.rows; row += kBundle, ++index) {
        body(Bundle{head, row, std::min(kBundle, task.rows - row), queries_ + index * query_floats_,
                    sums_ + index * sum_floats_, states_[index]});
      }
    }
  }

  // The part of a value's scale that is the same for all of a head's tokens.
  float head_scale(const StoredRows& stored, const TileCodec& codec, int head) const {
    const bool is_static = stored.scales && !stored.has_token_scales();
    return codec.unit * (is_static ? stored.scales[task.first_head + head] : 1);
  }

  void start(const Bundle& rows, Lookahead& lookahead) const {
    std::fill_n(rows.sums, sum_floats_, 0.0f);
    rows.state = State{splat(kLowestReference), Floats{}, Floats{}, {}};
    const int size = key_groups_.values;
    const int overlap = (key_groups_.count - 1) * size - key_groups_.last_value;
    RowBuffer buffer;
    float* const query = buffer.values;
    for (int row = 0; row < rows.count; ++row) {
      lookahead.pace(1);
      read_query(rows.head, rows.row + row, query);
      if (overlap > 0) {
        float* const last = query + (key_groups_.count - 1) * size;
        std::memmove(last + overlap, last, (size - overlap) * sizeof(float));
        std::fill_n(last, overlap, 0.0f);
      }
      // 16 bits a query leave an error 256 times below that of 8-bit keys.
      // As two signed bytes, they end at 127 * 256 + 127.
      const float most = key_codec_.uses_octets ? 0x7f7f : INT16_MAX;
      const float scale =
          key_codec_.uses_shorts ? greatest_magnitude(query, padded(job.keys.dim)) / most : 1;
      for (int lane = row; lane < kLanes; lane += padded_rows(rows.count)) {
        rows.state.query_scale[lane] = scale * head_scale(job.keys, key_codec_, rows.head);
      }
      for (int group = 0; group < key_groups_.count; ++group) {
        float reordered[kGroupValues];
        const float* group_values = query + group * size;
        if (key_codec_.interleaves) {
          for (int i = 0; i < kGroupValues; ++i)
            reordered[i] = group_values[value_at(key_codec_, i)];
          group_values = reordered;
        }
        Floats sum{};
        for (int i = 0; i < size; i += kLanes) {
          const Floats x = load(group_values + i);
          const int place = (group * rows.count + row) * size + i;
          if (key_codec_.uses_shorts) {
            const Ints code = round_to_even(confine(x / scale, -most, most));
            int16_t* const to = reinterpret_cast<int16_t*>(rows.queries) + place;
            if (key_codec_.uses_halves) {
              store(to, to_float16(confine(x / scale, -most, most)));
            } else if (key_codec_.uses_octets) {
              std::byte* const high = reinterpret_cast<std::byte*>(to) - i;
              store(high, __builtin_convertvector((code + 128) >> 8, Bytes));
              store(high + size, __builtin_convertvector(code, Bytes));
            } else {
              store(to, __builtin_convertvector(code, Halves));
            }
            sum += to_floats(code);
          } else {
            store(rows.queries + place, x);
            sum += x;
          }
        }
        if (!key_codec_.sums_offsets) continue;
        float* const sums = rows.queries + key_groups_.count * rows.count * size + group * kLanes;
        if (row == 0) store(sums, Floats{});
        for (int lane = row; lane < kLanes; lane += padded_rows(rows.count)) {
          sums[lane] = fold_sum(sum)[0];
        }
      }
    }
  }

  // Turns a tile's dot products into weights.
  template <int kPadded>
  KVX_INLINE void weigh(const Bundle& rows, const Tile& keys, const Tile& values, Range tokens,
                        Cover cover) const {
    constexpr int kScores = kTile * kPadded;
    const int count = static_cast<int>(tokens.end - tokens.begin);
    const int head = rows.head;
    State& state = rows.state;
    float* const scores = state.scores;
    const Floats query_scale = state.query_scale;
    if (job.keys.has_token_scales()) {
      for (int i = 0; i < kScores; i += kLanes) {
        store(scores + i,
              load(scores + i) * query_scale * keys.token_scales<kPadded>(head, i / kPadded));
      }
    } else {
      for (int i = 0; i < kScores; i += kLanes) store(scores + i, load(scores + i) * query_scale);
    }
    if (job.rule.softcap > 0) cap_scores(scores, kScores, job.rule.softcap);
    if (count < kTile) std::fill(scores + count * kPadded, scores + kScores, -INFINITY);
    for (int row = rows.row; cover == Cover::kSome && row < rows.row + rows.count; ++row) {
      visibility.apply(query_row(head, row), tokens, scores + row - rows.row, kPadded);
    }

    Floats greatest = state.reference;
    for (int i = 0; i < kScores; i += kLanes) greatest = max(load(scores + i), greatest);
    if (any(greatest - state.reference > kHeadroom)) raise(rows, fold_max<kPadded>(greatest));
    const Floats reference = state.reference;
    const bool scaled = job.values.has_token_scales();
    Floats total{};
    for (int i = 0; i < kScores; i += kLanes) {
      const Floats weight = exp(load(scores + i) - reference);
      total += weight;
      store(scores + i, scaled ? weight * values.token_scales<kPadded>(head, i / kPadded) : weight);
    }
    state.total += total;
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
    for (int group = 0; value_codec_.sums_offsets && group < value_groups_.count; ++group) {
      store(sums + group * kLanes, load(sums + group * kLanes) * shrink);
    }
  }

  void write(const Bundle& rows, float* partials) const {
    const int size = value_groups_.values;
    const float scale = head_scale(job.values, value_codec_, rows.head);
    for (int row = 0; row < rows.count; ++row) {
      float* const result = partials + partial_offset(rows.head, rows.row + row);
      const auto of_row = [&](Floats lanes) {
        float total = 0;
        for (int lane = row; lane < kLanes; lane += padded_rows(rows.count)) total += lanes[lane];
        return total;
      };
      for (int group = 0; group < value_groups_.count; ++group) {
        const float* const sums = rows.sums + (group * rows.count + row) * size;
        float* const to = result + value_groups_.first_value(group);
        if (value_codec_.interleaves) {
          const float* const offsets = rows.sums + value_groups_.count * rows.count * size;
          const float offset =
              value_codec_.sums_offsets ? of_row(load(offsets + group * kLanes)) : 0;
          for (int i = 0; i < kGroupValues; ++i) to[value_at(value_codec_, i)] = sums[i] + offset;
        } else {
          for (int i = 0; i < size; i += kLanes) store(to + i, load(sums + i) * scale);
        }
      }
      std::fill(result + job.values.dim, result + partial.reference, 0.0f);
      result[partial.reference] = rows.state.reference[row];
      result[partial.total] = of_row(rows.state.total);
    }
  }

  const TileCodec &key_codec_, &value_codec_;
  const Groups key_groups_, value_groups_;
  const int bundles_, query_floats_, sum_floats_;
  float* const queries_;
  float* const sums_;
  State* const states_;
  ScatteredPrefetch scattered_;
};

}  // namespace kvx::KVX_ISA
