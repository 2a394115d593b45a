// Decoding for the usual formats and head sizes, which are constants here. A block has up to 8
// query rows, in registers. Its warps take the tiles of its tokens in turn, and wait for no other
// warp until the end.
//
// The codes become 16-bit operands without rounding, and their scales are applied after the
// products. Queries and weights are split into parts, so the result is as exact as in float32. That
// is nearly free, as memory sets the pace.
//
// The lane 4 * g + t has the scores of row g. That is how they leave the first product and how
// weights enter the second. Its sums are those of the rows 2t and 2t + 1.
#pragma once

#include "cuda/kernels/centred_tiles.cuh"
#include "cuda/kernels/terms.cuh"

namespace kvx::cuda {

// A warp's queries, as matrices a. Their upper rows are one part, and their lower rows the next.
// What the registers have no room for is in shared memory: the third part of bfloat16, and all of
// the largest heads.
template <class Tiles>
class ResidentQueries {
  using Operands = typename Tiles::Operands;
  static constexpr int kSteps = Tiles::kDim / 16;
  static constexpr bool kInRegisters = Tiles::kShape.has_queries_in_registers();

 public:
  KVX_INLINE explicit ResidentQueries(const float* row) {
    float x[kSteps][4];
    float greatest = 0.0f;
    KVX_UNROLL
    for (int at = 0; at < 4 * kSteps; ++at) {
      x[at / 4][at % 4] = row[at / 4 * 16 + Tiles::key_channel(at % 4)];
      greatest = fmaxf(greatest, fabsf(x[at / 4][at % 4]));
    }
    unit = Operands::unit_for(max_of_lanes<4>(greatest));
    const float factor = reciprocal_of_unit(unit);
    KVX_UNROLL
    for (int at = 0; at < 2 * kSteps; ++at) {
      const float* const two = x[at / 2] + at % 2 * 2;
      uint32_t parts[Operands::kParts];
      Operands::split(two[0] * factor, two[1] * factor, parts);
      uint32_t* const matrix = kInRegisters ? matrices_[at / 2] : shared_matrix(at / 2);
      if (kInRegisters || warp_index() == 0) {
        matrix[at % 2 * 2] = parts[0];
        matrix[at % 2 * 2 + 1] = parts[1];
      }
      if constexpr (Operands::kParts > 2) {
        if (warp_index() == 0) third_parts(at / 2)[at % 2] = parts[2];
      }
    }
  }

  // Multiplies the channels from 16 * step on. A whole product is products[i] + products[i + 2].
  KVX_INLINE void multiply(float (&products)[4], int step, uint32_t b0, uint32_t b1) const {
    if constexpr (kInRegisters) {
      Operands::multiply(products, matrices_[step], b0, b1);
    } else {
      const uint4 a = load<uint4>(shared_matrix(step));
      Operands::multiply(products, {a.x, a.y, a.z, a.w}, b0, b1);
    }
    if constexpr (Operands::kParts > 2) {
      const uint2 third = load<uint2>(third_parts(step));
      Operands::multiply(products, {0, third.x, 0, third.y}, b0, b1);
    }
  }

  float unit;  // of the products

 private:
  KVX_INLINE static uint32_t* common_words() {
    constexpr int kWarpBytes = Tiles::kShape.warp_bytes();
    return reinterpret_cast<uint32_t*>(shared_memory() + warp_count() * kWarpBytes);
  }
  KVX_INLINE static uint32_t* shared_matrix(int step) {
    return common_words() + 4 * (step * kWarp + lane_index());
  }
  KVX_INLINE static uint32_t* third_parts(int step) {
    return common_words() + (kInRegisters ? 0 : 4 * kSteps * kWarp) +
           2 * (step * kWarp + lane_index());
  }

  uint32_t matrices_[kSteps][4];
};

// A whole block puts its queries in shared memory, and zeros for the rows that it lacks.
KVX_CALLED void stage_queries(const WaveArguments& wave, float* queries) {
  const TaskView view(wave, own_source(wave));
  KVX_NO_UNROLL
  for (int row = common_warp_index(); row < DecodeShape::kRows; row += warp_count()) {
    float* const query = queries + row * query_stride(view.job.keys.dim);
    if (row < view.task.rows) {
      view.read_query(view.row(row), query);
    } else {
      clear_row(query, view.job.keys.dim);
    }
  }
}

// A warp's partial results in shared memory.
KVX_INLINE float* warp_partial(int dim, int warp, int row) {
  const int place = warp * DecodeShape::kRows + row;
  return reinterpret_cast<float*>(shared_memory()) + place * partial_stride(dim);
}

template <class Tiles>
class TunedDecode {
  static constexpr int kDim = Tiles::kDim;
  static constexpr int kTokens = Tiles::kTokens;
  static constexpr int kStageBytes = Tiles::kShape.stage_bytes();
  static constexpr int kScratchFloats = Tiles::kShape.scratch_floats();
  using Operands = typename Tiles::Operands;
  using Numbers = typename Tiles::Numbers;
  using Queries = ResidentQueries<Tiles>;

 public:
  KVX_INLINE explicit TunedDecode(const TaskView& view)
      : view_(view),
        tiles_(view, terms() + DecodeShape::kRows * (kTokens + 2)),
        stretch_(view.stretch(tiles_.reach(), kTokens)) {}

  // It leaves each warp's partial results in shared memory.
  KVX_INLINE void run() {
    const int stride = warp_count() * kTokens;
    int left = stretch_.size() - common_warp_index() * kTokens;
    if (left > 0) tiles_.locate(stretch_, left);
    await_earlier_kernels();
    fetch(0, left, stride);
    const Terms<kTokens> rule = rule_terms();
    const TileKinds<kTokens> kinds = rule.kinds();
    if (const int row = lane_index(); row < DecodeShape::kRows) {
      notes(row) = {rule.limit_of(row), rule.list_of(row)};
    }
    const Queries queries = read_queries();
    tiles_.meet(queries);

    for (int turn = 0; left > 0; left -= stride, turn ^= 1) {
      fetch(turn ^ 1, left - stride, stride);
      const bool has_terms = kinds.has_terms(left);
      if (has_terms) rule_terms().stage(left, terms());
      await_copies<1>();
      __syncwarp();
      tiles_.open(stage(turn), stretch_, left);
      Numbers numbers;
      find_products(queries, numbers);
      if (has_terms || kinds.is_limited(left) || view_.job.rule.softcap > 0.0f) {
        apply_rule(left, has_terms, numbers);
      }
      add_values(apply_softmax(numbers), numbers);
      __syncwarp();  // The next turn overwrites this stage and the terms.
    }
    write_sums();
  }

 private:
  KVX_INLINE Terms<kTokens> rule_terms() const {
    return {view_.renewed(), stretch_, 0, DecodeShape::kRows};
  }
  KVX_INLINE static uint8_t* stage(int turn) {
    return shared_memory() + (turn * warp_count() + warp_index()) * kStageBytes;
  }
  KVX_INLINE static float* terms() {
    uint8_t* const after_stages = shared_memory() + 2 * warp_count() * kStageBytes;
    return reinterpret_cast<float*>(after_stages) + warp_index() * kScratchFloats;
  }

  // Few tiles need these, so they take no registers.
  struct Notes {
    int limit, list;
  };
  KVX_INLINE static Notes& notes(int row) {
    return reinterpret_cast<Notes*>(terms() + DecodeShape::kRows * kTokens)[row];
  }

  // It also reads the block table for the tile after, so that no copy waits for that.
  KVX_INLINE void fetch(int turn, int left, int stride) {
    if (left > 0) {
      tiles_.fetch(stage(turn));
      tiles_.locate(stretch_, left - stride);
    }
    close_copies();
  }

  // They pass through the second stage, while the first tiles are on their way.
  KVX_INLINE Queries read_queries() const {
    static_assert(4 * DecodeShape::kRows * query_stride(kDim) <= kStageBytes);
    float* const rows = reinterpret_cast<float*>(shared_memory() + warp_count() * kStageBytes);
    stage_queries(view_.wave, rows);
    __syncthreads();
    const Queries queries(rows + quad_index() * query_stride(kDim));
    __syncthreads();  // All warps have their queries.
    return queries;
  }

  KVX_INLINE void find_products(const Queries& queries, Numbers& products) const {
    float sums[kTokens / 8][4] = {};
    KVX_UNROLL
    for (int channel = 0; channel < kDim; channel += 32) {
      KVX_UNROLL
      for (int token = 0; token < kTokens; token += 16) {
        uint32_t keys[2][2][2];
        tiles_.read_keys(token, channel, keys);
        KVX_UNROLL
        for (int at = 0; at < 4; ++at) {
          const uint32_t (&b)[2] = keys[at % 2][at / 2];
          queries.multiply(sums[token / 8 + at % 2], channel / 16 + at / 2, b[0], b[1]);
        }
      }
    }
    KVX_UNROLL
    for (int i = 0; i < kTokens / 4; ++i) products[i] = sums[i / 2][i % 2] + sums[i / 2][i % 2 + 2];
    tiles_.scale_products(products, queries, queries.unit);
  }

  KVX_INLINE void apply_rule(int left, bool has_terms, Numbers& scores) const {
    if (const float softcap = view_.job.rule.softcap; softcap > 0.0f) {
      KVX_UNROLL
      for (float& score : scores) score = capped(score, softcap);
    }
    KVX_UNROLL
    for (int i = 0; i < kTokens / 4; ++i) {
      const int offset = Tiles::token(i);
      float term = has_terms ? terms()[notes(quad_index()).list * kTokens + offset] : 0.0f;
      if (left - offset <= notes(quad_index()).limit) term = -INFINITY;
      scores[i] = add_term(scores[i], term);
    }
  }

  // Turns scores into the weights of the codes. Returns what is left of the row's earlier weights.
  KVX_INLINE float apply_softmax(Numbers& numbers) {
    float greatest = -FLT_MAX;
    KVX_UNROLL
    for (int i = 0; i < kTokens / 4; ++i) {
      greatest = fmaxf(greatest, tiles_.least_reference(numbers[i], i));
    }
    const float keep = softmax_.raise(greatest);
    KVX_UNROLL
    for (float& number : numbers) number = softmax_.weigh(number);
    tiles_.scale_weights(numbers, keep);
    return keep;
  }

  KVX_INLINE void add_values(float keep, const Numbers& weights) {
    const float2 keeps = for_sums(keep);
    uint32_t parts[kTokens / 8][Operands::kParts];
    KVX_UNROLL
    for (int i = 0; i < kTokens / 8; ++i)
      Operands::split(weights[2 * i], weights[2 * i + 1], parts[i]);
    KVX_UNROLL
    for (int channel = 0; channel < kDim; channel += 32) {
      // The tensor cores round towards 0, which would add up over a long sequence.
      float fresh[2][4] = {};
      KVX_UNROLL
      for (int token = 0; token < kTokens; token += 16) {
        uint32_t values[2][4];
        tiles_.read_values(token, channel, values);
        KVX_UNROLL
        for (int at = 0; at < 2 * Operands::kParts; ++at) {
          Operands::multiply(fresh[at % 2], values[at % 2], parts[token / 8][at / 2],
                             parts[token / 8 + 1][at / 2]);
        }
      }
      tiles_.add_centre(channel, fresh);
      KVX_UNROLL
      for (int at = 0; at < 8; ++at) {
        float& sum = sums_[channel / 16 + at / 4][at % 4];
        sum = fmaf(sum, at % 2 ? keeps.y : keeps.x, fresh[at / 4][at % 4]);
      }
    }
  }

  KVX_INLINE void write_sums() {
    tiles_.add_frame_centre(sums_);
    float factor;
    const Softmax state = softmax_.settle(factor);
    const float2 factors = for_sums(factor);
    __syncthreads();  // All warps are done with the stages.
    if (lane_in_quad() == 0) {
      float* const tail = warp_partial(kDim, warp_index(), quad_index()) + kDim;
      store(tail, float2{state.reference, state.total});
    }
    KVX_UNROLL
    for (int at = 0; at < kDim / 4; ++at) {
      float* const row = warp_partial(kDim, warp_index(), 2 * lane_in_quad() + at % 2);
      row[Tiles::value_channel(at / 4, at % 4 / 2)] =
          sums_[at / 4][at % 4] * (at % 2 ? factors.y : factors.x);
    }
  }

  const TaskView& view_;
  Tiles tiles_;
  const Stretch stretch_;
  RunningSoftmax softmax_;
  float sums_[kDim / 16][4] = {};
};

// One kernel has all formats, since a launch may also have tasks of float16 copies.
template <int Dim>
KVX_INLINE void decode_tuned(const WaveArguments& wave) {
  let_next_kernel_start();
  if (own_task(wave).rows == 0) return await_earlier_kernels();
  const TaskView view(wave, own_source(wave));
  const auto format = static_cast<FormatNumber>(view.job.keys.format);
  if (format == FormatNumber::kFloat16) {
    TunedDecode<RowTiles<Float16, Dim>>(view).run();
  } else {
    // With a constant source, the arguments are operands that need no load.
    const TaskView stored(wave, kStored);
    if (format == FormatNumber::kBFloat16) {
      TunedDecode<RowTiles<BFloat16, Dim>>(stored).run();
    } else if (format == FormatNumber::kInt8) {
      TunedDecode<RowTiles<Int8, Dim>>(stored).run();
    } else if (format == FormatNumber::kFp8) {
      TunedDecode<RowTiles<Fp8, Dim>>(stored).run();
    } else {
      TunedDecode<CentredTiles<Dim>>(stored).run();
    }
  }
  __syncthreads();  // All warps have left their results.
  KVX_NO_UNROLL
  for (int row = common_warp_index(); row < own_task(wave).rows; row += warp_count()) {
    constexpr int kStride = DecodeShape::kRows * partial_stride(Dim);
    float* const partial = partial_at(wave, task_of_block(wave), head_of_block(wave), row);
    const Softmax state =
        merge_parts<4>(warp_partial(Dim, 0, row), kStride, warp_count(), Dim, partial);
    if (lane_index() == 0) store(partial + Dim, float2{state.reference, state.total});
  }
  finish_if_last<16>(wave);
}

#define KVX_TUNED_DECODE(dim)                                                            \
  KVX_KERNEL_OF(DecodeShape{dim}.most_warps() * kWarp, decode_##dim, WaveArguments, 1) { \
    decode_tuned<dim>(job);                                                              \
  }

KVX_TUNED_DECODE(64)
KVX_TUNED_DECODE(128)
KVX_TUNED_DECODE(256)

}  // namespace kvx::cuda
