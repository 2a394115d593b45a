// Prefill for precision="fast", with a constant head size. Queries, keys, weights and values are
// each one 16-bit operand. A block's warps share a tile of tokens, and each has rows of its own.
//
// A warp's rows come in *bands* of 16. The lane 4 * g + t has the rows g and g + 8 of each band,
// and of those the tokens or channels 2t and 2t + 1 of each 8.
#pragma once

#include "cuda/kernels/prefill_tile.cuh"
#include "cuda/kernels/terms.cuh"

namespace kvx::cuda {

// A warp's rows before and after the products. It takes several at once, to hide their latency.
template <class Operands, int Dim>
class PrefillRows {
  static constexpr PrefillShape kShape{Dim};
  static constexpr int kRows = kShape.warp_rows();
  static constexpr int kRowStride = kShape.row_stride();
  static constexpr int kNotesAt = kShape.row_notes_at();
  static constexpr int kChunks = Dim / kWarp;
  static constexpr int kAtOnce = 4;
  using Rows = float[kAtOnce][kChunks];

 public:
  KVX_INLINE static RowNotes& notes(int row) {
    return reinterpret_cast<RowNotes*>(shared_memory() + kNotesAt)[row];
  }
  // These take the place of the queries and the tile in the end.
  KVX_INLINE static float* partial(int row) {
    static_assert(4 * kShape.rows() * partial_stride(Dim) <= kNotesAt);
    return reinterpret_cast<float*>(shared_memory()) + row * partial_stride(Dim);
  }

  // The scale is left to the factor, so that queries of 16 bits are not rounded again.
  KVX_INLINE static void stage_queries(const TaskView& view, int first) {
    const AttendArguments& job = view.job;
    float balance[kChunks];
    find_balance(view, balance);
    KVX_NO_UNROLL
    for (int done = first; done < first + kRows; done += kAtOnce) {
      Rows x;
      read_queries(view, done, x);
      KVX_UNROLL
      for (int at = 0; at < kAtOnce * kChunks; ++at)
        x[at / kChunks][at % kChunks] *= balance[at % kChunks];
      if (job.keys.rotated) rotate(x);
      KVX_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const WarpGroup<WarpOfRegisters> whole{x[i], Dim, lane_index(), nullptr};
        const float unit = Operands::unit_for(whole.greatest_magnitude());
        auto* const row = reinterpret_cast<uint16_t*>(shared_memory() + (done + i) * kRowStride);
        KVX_UNROLL
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          row[chunk * kWarp + lane_index()] =
              static_cast<uint16_t>(Operands::pair(x[i][chunk] * reciprocal_of_unit(unit), 0.0f));
        }
        if (lane_index() == 0) notes(done + i).factor = unit * job.rule.scale;
      }
    }
  }

  // Writes the outputs of rows that need nothing more, and leaves the others to `finish`.
  KVX_INLINE static void write_results(const TaskView& view, int first) {
    const AttendArguments& job = view.job;
    const bool is_whole = view.task.parts[kStored] + view.task.parts[kCopies] == 1 &&
                          job.sink_logits.type == kAbsent && job.prior_lse.type == kAbsent &&
                          !view.segment.is_broken;
    const int end = lesser(first + kRows, view.task.rows);
    KVX_NO_UNROLL
    for (int done = first; done < end; done += kAtOnce) {
      Rows x;
      bool is_spoiled = false;
      KVX_UNROLL
      for (int at = 0; at < kAtOnce * kChunks; ++at) {
        float& sum = x[at / kChunks][at % kChunks];
        sum = partial(done + at / kChunks)[at % kChunks * kWarp + lane_index()];
        is_spoiled |= !(fabsf(sum) <= FLT_MAX);
      }
      const bool writes_outputs = is_whole && !__any_sync(kAllLanes, is_spoiled);
      if (writes_outputs) {
        write_outputs(view, done, end, x);
      } else {
        write_partials(view, done, end, x);
      }
      const int own = done + lane_index();
      if (lane_index() >= kAtOnce || own >= end) continue;
      const float2 tail = tail_of(partial(own), Dim);
      store(view.partial(own) + Dim, float2{tail.x, writes_outputs ? kWrittenTotal : tail.y});
      if (writes_outputs && job.lse.type != kAbsent) {
        store(view.row_of(job.lse, view.row(own)), tail.x + logf(tail.y));
      }
    }
  }

 private:
  KVX_INLINE static void rotate(Rows& x) {
    KVX_UNROLL
    for (int i = 0; i < kAtOnce; ++i) rotate_chunks<WarpOfRegisters>(x[i], Dim, lane_index());
  }

  // Gives what the lane's channels of a query must be multiplied by.
  KVX_INLINE static void find_balance(const TaskView& view, float (&balance)[kChunks]) {
    KVX_UNROLL
    for (float& factor : balance) factor = 1.0f;
    if (!is_centred(view.job.keys)) return;
    Cohorts cohorts = view.job.keys.cohorts;
    cohorts.dim = Dim;  // It is the same, but a constant.
    const CentredLane<WarpOfRegisters> lane{cohorts, view.frame(), view.kv_head(), lane_index()};
    lane.apply_balance(balance, true);
  }

  KVX_INLINE static void read_queries(const TaskView& view, int first_row, Rows& x) {
    const TensorArgument& q = view.job.q;
    const uint8_t* starts[kAtOnce];
    KVX_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      starts[i] = view.row_of(q, view.row(first_row + i)) + lane_index() * q.dim_stride;
    }
    with_float_type(q.type, [&](auto type) {
      KVX_UNROLL
      for (int at = 0; at < kAtOnce * kChunks; ++at) {
        const int i = at / kChunks, chunk = at % kChunks;
        x[i][chunk] = load_number(starts[i] + chunk * kWarp * q.dim_stride, type.value);
      }
    });
  }

  KVX_INLINE static void write_outputs(const TaskView& view, int first_row, int end, Rows& x) {
    const TensorArgument& out = view.job.out;
    uint8_t* starts[kAtOnce];
    KVX_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      starts[i] = view.row_of(out, view.row(first_row + i)) + lane_index() * out.dim_stride;
      const float reciprocal = reciprocal_of(tail_of(partial(first_row + i), Dim).y);
      KVX_UNROLL
      for (float& sum : x[i]) sum *= reciprocal;
    }
    if (view.job.values.rotated) rotate(x);
    with_float_type(out.type, [&](auto type) {
      KVX_UNROLL
      for (int at = 0; at < kAtOnce * kChunks; ++at) {
        const int i = at / kChunks, chunk = at % kChunks;
        uint8_t* const place = starts[i] + chunk * kWarp * out.dim_stride;
        if (first_row + i < end) store_number(place, type.value, x[i][chunk]);
      }
    });
  }

  KVX_INLINE static void write_partials(const TaskView& view, int first_row, int end,
                                        const Rows& x) {
    float* const start = view.partial(first_row) + lane_index();
    KVX_UNROLL
    for (int at = 0; at < kAtOnce * kChunks; ++at) {
      const int i = at / kChunks, chunk = at % kChunks;
      if (first_row + i < end) start[i * partial_stride(Dim) + chunk * kWarp] = x[i][chunk];
    }
  }
};

// Unless it `Converts`, both keys and values are stored as `Codec`.
template <class Codec, bool Converts, int Dim>
class FastPrefill {
  static constexpr PrefillShape kShape{Dim};
  static constexpr int kRows = kShape.warp_rows();
  static constexpr int kBands = kRows / 16;
  static constexpr int kTokens = kShape.tokens();
  static constexpr int kRowStride = kShape.row_stride();
  static constexpr int kTermsAt = kShape.terms_at();
  using Operands = Halves<Codec>;
  using Rows = PrefillRows<Operands, Dim>;
  using Tile = PrefillTile<Dim>;
  using Scores = float[kBands][kTokens / 8][4];

 public:
  KVX_INLINE explicit FastPrefill(const TaskView& view)
      : view_(view), stretch_(view.stretch(view.whole_reach(), kTokens)) {}

  KVX_INLINE void run() {
    int left = stretch_.size();
    if (left > 0) {
      locate(left);
      if constexpr (!Converts) fetch(0, left);
    }
    int limit = INT32_MAX;  // of the warp's last row
    if (first_row_ < view_.task.rows) {
      Rows::stage_queries(view_, first_row_);
      limit = note_rows();
    }
    const TileKinds<kTokens> kinds = rule_terms().kinds();

    // The code that converts is long, so the first tile gets a turn of its own instead of a copy.
    int turn = Converts ? 1 : 0;
    for (left += turn * kTokens; left > 0; left -= kTokens, turn ^= 1) {
      bool sees_tile = left > limit && left <= stretch_.size();
      const bool has_terms = sees_tile && kinds.has_terms(left);
      if (has_terms) sees_tile = rule_terms().stage(left, terms());
      if constexpr (!Converts) await_copies<0>();
      __syncthreads();  // This tile has arrived, and all warps are done with the one before.
      if (left > kTokens) fetch(turn ^ 1, left - kTokens);
      if (!sees_tile) continue;
      const Tile tile(turn);
      Scores scores = {};
      multiply_keys(tile, scores);
      scale_products(tile, scores);
      if (view_.job.rule.softcap > 0.0f) cap(scores);
      if (has_terms) add_terms(scores);
      if (kinds.is_limited(left)) hide_past_limits(left, scores);
      apply_softmax(tile, scores);
      multiply_values(tile, scores);
    }
    __syncthreads();  // All warps are done with the queries and the tile.
    stage_sums();
    __syncwarp();
    Rows::write_results(view_.renewed(), first_row_);
  }

 private:
  // The lane's row `i`, in the unit.
  KVX_INLINE int row(int i) const { return first_row_ + 8 * i + quad_index(); }
  // The first of the lane's two tokens or channels, among those from 8 * eight on.
  KVX_INLINE static int column(int eight) { return 8 * eight + 2 * lane_in_quad(); }
  KVX_INLINE static float* two_of(Scores& scores, int i, int eight) {
    return scores[i / 2][eight] + i % 2 * 2;
  }
  KVX_INLINE static float2 token_factors(const Tile& tile, int list, int eight) {
    return load<float2>(tile.factors(list) + column(eight));
  }
  KVX_INLINE float* terms() const {
    return reinterpret_cast<float*>(shared_memory() + kTermsAt) +
           warp_ * view_.wave.term_rows * kTokens;
  }

  KVX_INLINE Terms<kTokens> rule_terms() const {
    return {view_.renewed(), stretch_, first_row_, kRows};
  }

  // Returns the last row's limit.
  KVX_INLINE int note_rows() const {
    const Terms<kTokens> rule = rule_terms();
    const int own = first_row_ + lane_index();
    if (lane_index() < kRows) {
      Rows::notes(own).limit = rule.limit_of(own);
      Rows::notes(own).list = rule.list_of(own);
    }
    return rule.limit_of(first_row_ + kRows - 1);
  }

  KVX_INLINE void locate(int left) {
    slot_ = view_.slot_of_token(stretch_.token(left, Tile::own_token(warp_)));
  }

  // It also reads the block table for the tile after.
  KVX_INLINE void fetch(int turn, int left) {
    const Slot slot = slot_;
    locate(left - kTokens);
    if constexpr (Converts) {
      Tile(turn).convert(view_, warp_, slot);
    } else {
      Tile(turn).copy(view_, warp_, slot);
    }
  }

  KVX_INLINE void multiply_keys(const Tile& tile, Scores& products) const {
    const uint8_t* const start = shared_memory() + quarters_down(kRowStride);
    KVX_UNROLL
    for (int step = 0; step < Dim / 16; ++step) {
      uint32_t queries[kBands][4];
      KVX_UNROLL
      for (int band = 0; band < kBands; ++band) {
        load_matrices<false>(queries[band],
                             start + (first_row_ + 16 * band) * kRowStride + 32 * step);
      }
      KVX_UNROLL
      for (int token = 0; token < kTokens; token += 16) {
        uint32_t keys[4];
        load_matrices<false>(
            keys, tile.rows(0) + quarters_along(kRowStride) + token * kRowStride + 32 * step);
        KVX_UNROLL
        for (int at = 0; at < 2 * kBands; ++at) {
          const int band = at % kBands, half = at / kBands;
          Operands::multiply(products[band][token / 8 + half], queries[band], keys[2 * half],
                             keys[2 * half + 1]);
        }
      }
    }
  }

  // Calls body(i, eight, the two scores) for each of the lane's rows, and each 8 tokens.
  template <class Body>
  KVX_INLINE static void for_pairs(Scores& scores, const Body& body) {
    KVX_UNROLL
    for (int i = 0; i < 2 * kBands; ++i) {
      KVX_UNROLL
      for (int eight = 0; eight < kTokens / 8; ++eight) body(i, eight, two_of(scores, i, eight));
    }
  }

  KVX_INLINE void scale_products(const Tile& tile, Scores& scores) const {
    for_pairs(scores, [&](int i, int eight, float* two) {
      const float factor = Rows::notes(row(i)).factor;
      const float2 scales =
          Converts ? token_factors(tile, Tile::kKeyScales, eight) : float2{1.0f, 1.0f};
      two[0] *= scales.x * factor;
      two[1] *= scales.y * factor;
    });
  }

  KVX_INLINE void cap(Scores& scores) const {
    const float softcap = view_.job.rule.softcap;
    for_pairs(scores, [&](int, int, float* two) {
      two[0] = capped(two[0], softcap);
      two[1] = capped(two[1], softcap);
    });
  }

  KVX_INLINE void add_terms(Scores& scores) const {
    int list = 0;
    for_pairs(scores, [&](int i, int eight, float* two) {
      if (eight == 0) list = Rows::notes(row(i)).list;
      const float2 own = load<float2>(terms() + list * kTokens + column(eight));
      two[0] = add_term(two[0], own.x);
      two[1] = add_term(two[1], own.y);
    });
    __syncwarp();  // The next tile's terms take their place.
  }

  KVX_INLINE void hide_past_limits(int left, Scores& scores) const {
    int seen = 0;
    for_pairs(scores, [&](int i, int eight, float* two) {
      if (eight == 0) seen = left - Rows::notes(row(i)).limit - column(0);
      if (8 * eight >= seen) two[0] = -INFINITY;
      if (8 * eight + 1 >= seen) two[1] = -INFINITY;
    });
  }

  // Turns scores into the weights of the staged values.
  KVX_INLINE void apply_softmax(const Tile& tile, Scores& scores) {
    float greatest[2 * kBands] = {};
    for_pairs(scores, [&](int i, int eight, const float* two) {
      float first = two[0];
      float second = two[1];
      if constexpr (Converts) {
        const float2 logs = token_factors(tile, Tile::kValueLogs, eight);
        first += logs.x;
        second += logs.y;
      }
      greatest[i] = eight == 0 ? fmaxf(first, second) : fmaxf(greatest[i], fmaxf(first, second));
    });
    float keeps[2 * kBands];
    bool has_risen = false;
    KVX_UNROLL
    for (int i = 0; i < 2 * kBands; ++i) {
      keeps[i] = softmax_[i].raise(greatest[i]);
      has_risen |= keeps[i] != 1.0f;
    }
    if (__any_sync(kAllLanes, has_risen)) {
      KVX_UNROLL
      for (int at = 0; at < kBands * Dim / 2; ++at) {
        const int band = at / (Dim / 2), eight = at % (Dim / 2) / 4, c = at % 4;
        sums_[band][eight][c] *= keeps[2 * band + c / 2];
      }
    }
    for_pairs(scores, [&](int i, int eight, float* two) {
      const float2 scales =
          Converts ? token_factors(tile, Tile::kValueScales, eight) : float2{1.0f, 1.0f};
      two[0] = softmax_[i].weigh(two[0]) * scales.x;
      two[1] = softmax_[i].weigh(two[1]) * scales.y;
    });
  }

  KVX_INLINE void multiply_values(const Tile& tile, const Scores& weights) {
    const uint8_t* const start = tile.rows(1) + quarters_down(kRowStride);
    KVX_UNROLL
    for (int token = 0; token < kTokens; token += 16) {
      uint32_t pairs[kBands][4];
      KVX_UNROLL
      for (int at = 0; at < 4 * kBands; ++at) {
        const float* const two = weights[at / 4][token / 8 + at % 4 / 2] + at % 2 * 2;
        pairs[at / 4][at % 4] = Operands::pair(two[0], two[1]);
      }
      KVX_UNROLL
      for (int step = 0; step < Dim / 16; ++step) {
        uint32_t values[4];
        load_matrices<true>(values, start + token * kRowStride + 32 * step);
        KVX_UNROLL
        for (int at = 0; at < 2 * kBands; ++at) {
          const int band = at % kBands, half = at / kBands;
          Operands::multiply(sums_[band][2 * step + half], pairs[band], values[2 * half],
                             values[2 * half + 1]);
        }
      }
    }
  }

  KVX_INLINE void stage_sums() const {
    KVX_UNROLL
    for (int i = 0; i < 2 * kBands; ++i) {
      float factor;
      const Softmax state = softmax_[i].settle(factor);
      float* const partial = Rows::partial(row(i));
      if (lane_in_quad() == 0) store(partial + Dim, float2{state.reference, state.total});
      KVX_UNROLL
      for (int eight = 0; eight < Dim / 8; ++eight) {
        const float* const two = sums_[i / 2][eight] + i % 2 * 2;
        store(partial + column(eight), float2{two[0] * factor, two[1] * factor});
      }
    }
  }

  const TaskView& view_;
  const Stretch stretch_;
  const int warp_ = common_warp_index();
  const int first_row_ = warp_ * kRows;
  Slot slot_ = {};
  RunningSoftmax softmax_[2 * kBands];
  float sums_[kBands][Dim / 8][4] = {};
};

template <class Codec, bool Converts, int Dim>
KVX_INLINE void prefill_fast(const WaveArguments& wave) {
  if (own_task(wave).rows == 0) return;
  // Only a format of fewer bits has copies.
  const TaskView view(wave, Converts ? own_source(wave) : kStored);
  FastPrefill<Codec, Converts, Dim>(view).run();
}

#define KVX_FAST_PREFILL(dim)                                                                     \
  KVX_KERNEL(prefill_float16_##dim, WaveArguments, 2) { prefill_fast<Float16, false, dim>(job); } \
  KVX_KERNEL(prefill_bfloat16_##dim, WaveArguments, 2) {                                          \
    prefill_fast<BFloat16, false, dim>(job);                                                      \
  }                                                                                               \
  KVX_KERNEL(prefill_converted_##dim, WaveArguments, 2) { prefill_fast<Float16, true, dim>(job); }

KVX_FAST_PREFILL(64)
KVX_FAST_PREFILL(128)
KVX_FAST_PREFILL(256)

}  // namespace kvx::cuda
