// How fast prefill stages a tile. Two warps take its keys and two its values. They copy 16-bit
// rows, and decode others to float16, so a code is decoded once for all the block's query rows. A
// row's scale stays apart, as float16 may lack the range for it.
#pragma once

#include "cuda/kernels/row_tiles.cuh"

namespace kvx::cuda {

// Reads a row in global memory, eight values at a time, without its scale.
template <class Codec>
struct RowReader {
  KVX_INLINE RowReader(const StoredArgument& stored, const uint8_t* /*frame*/, Slot slot, int head)
      : piece{codes_at(stored, slot, head), 0, nullptr},
        scale(stored.scales ? *scale_at(stored, slot, head) : 1.0f) {}

  KVX_INLINE uint4 read(int i) const {
    if constexpr (std::is_same_v<Codec, Float16>) {
      return load<uint4>(piece.rows + 2 * i);
    } else if constexpr (std::is_same_v<Codec, Int8> || std::is_same_v<Codec, Fp8>) {
      const uint2 codes = load<uint2>(piece.rows + i);
      // With the middle bytes swapped, the even and the odd ones are the first and the last two.
      const Pairs first = widen(Codec{}, __byte_perm(codes.x, 0, 0x3120));
      const Pairs second = widen(Codec{}, __byte_perm(codes.y, 0, 0x3120));
      return {first.even, first.odd, second.even, second.odd};
    } else {
      float x[8];
      decode_eight(Codec{}, piece, 0, i, x);
      // A value that overflows becomes NaN, so that its rows are redone. As -inf, a key would hide.
      const auto pair = [&](int at) {
        const uint32_t narrowed = float16_pair(x[at], x[at + 1]);
        return multiply_add_pairs(narrowed, 0, narrowed);
      };
      return {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  Piece piece;
  float scale;
};

// Its scale is the factor of a multiple of 1. That keeps each value below 2^15.
template <>
struct RowReader<Kv4> {
  KVX_INLINE RowReader(const StoredArgument& stored, const uint8_t* frame, Slot slot, int head)
      : row(Kv4::row_in(stored.codes, stored.cohorts, frame, slot_number(stored, slot), head)) {
    const int bits = load_uint16(row.record + row.cohorts.scale_at(row.member));
    const float step = (bits & Kv4::kGreatestCount) / Kv4::kUnitsPerMultiple;
    const float multiple = static_cast<int8_t>(row.record[row.cohorts.multiple_at(row.member)]);
    scale = as_float(Kv4::unit_bits(bits)) * Kv4::kUnitsPerMultiple;
    steps = float16_pair(step, step);
    multiples = float16_pair(multiple, multiple);
  }

  KVX_INLINE uint4 read(int i) const {
    const Pairs first = read_four(i);
    const Pairs second = read_four(i + 4);
    return {first.even, first.odd, second.even, second.odd};
  }

  // Gives the channels i and i + 1 as the even pair, and the next two as the odd one.
  KVX_INLINE Pairs read_four(int i) const {
    uint32_t codes;
    if (row.cohorts.of_values) {
      const uint4 words = load<uint4>(row.record + row.cohorts.code_at(row.member & ~3, i));
      const uint32_t own_bytes = 0x40 + 0x11 * (row.member % 4);
      codes = __byte_perm(__byte_perm(words.x, words.z, own_bytes),
                          __byte_perm(words.y, words.w, own_bytes), 0x5410);
    } else {
      codes = __byte_perm(load_uint32(row.record + row.cohorts.code_at(row.member, i)), 0, 0x3120);
    }
    const Pairs rest = widen_high_nibbles(i / 16 % 2 ? codes : codes << 4);
    const Pairs centre = widen(Int8{}, __byte_perm(load_uint32(row.centre + i), 0, 0x3120));
    // The step and both codes are exact in float16, but their products are not.
    const auto value = [&](uint32_t of_rest, uint32_t of_centre) {
      return multiply_add_pairs(of_centre, multiples, multiply_add_pairs(of_rest, steps, 0));
    };
    return {value(rest.even, centre.even), value(rest.odd, centre.odd)};
  }

  Kv4::Row row;
  float scale;
  uint32_t steps, multiples;
};

template <int Dim>
class PrefillTile {
  static constexpr PrefillShape kShape{Dim};
  static constexpr int kTokens = kShape.tokens();
  static constexpr int kWarpTokens = 2 * kTokens / kWarps;
  static constexpr int kRowStride = kShape.row_stride();
  static constexpr int kSideBytes = kShape.side_bytes();
  static constexpr int kStageBytes = kShape.stage_bytes();
  static constexpr int kStagesAt = kShape.stages_at();

 public:
  // The lists of the tokens' factors, which only `convert` makes.
  enum { kKeyScales, kValueScales, kValueLogs };

  KVX_INLINE explicit PrefillTile(int turn)
      : start_(shared_memory() + kStagesAt + turn * kStageBytes) {}

  KVX_INLINE uint8_t* rows(int side) const { return start_ + side * kSideBytes; }
  KVX_INLINE float* factors(int list) const {
    return reinterpret_cast<float*>(rows(2)) + list * kTokens;
  }

  // The token whose slot the lane must pass to `copy` or `convert`.
  KVX_INLINE static int own_token(int warp) {
    return first_token(warp) + lane_index() % kWarpTokens;
  }

  KVX_INLINE void copy(const TaskView& view, int warp, Slot slot) const {
    uint8_t* const to = rows(side_of(warp)) + first_token(warp) * kRowStride;
    start_row_copies<kWarpTokens, 2 * Dim>(stored_of(view, warp), view.kv_head(), slot, to);
    close_copies();
  }

  KVX_INLINE void convert(const TaskView& view, int warp, Slot slot) const {
    const auto format = static_cast<FormatNumber>(stored_of(view, warp).format);
#define KVX_CONVERT_CASE(Codec) \
  if (format == FormatNumber::k##Codec) return convert_from<Codec>(view, warp, slot);
    KVX_FORMATS(KVX_CONVERT_CASE)
#undef KVX_CONVERT_CASE
  }

 private:
  KVX_INLINE static int side_of(int warp) { return warp / 2; }
  KVX_INLINE static int first_token(int warp) { return warp % 2 * kWarpTokens; }
  KVX_INLINE static const StoredArgument& stored_of(const TaskView& view, int warp) {
    return side_of(warp) ? view.job.values : view.job.keys;
  }

  // A quad takes a row. Neighbouring quads are 4 rows apart, so that they write to other banks.
  template <class Codec>
  KVX_INLINE void convert_from(const TaskView& view, int warp, Slot slot) const {
    if constexpr (Codec::kCodeType != kF32 && Codec::kCodeType != kBF16) {
      KVX_UNROLL
      for (int first = 0; first < kWarpTokens; first += 8) {
        const int own = first + quad_index() / 2 + quad_index() % 2 * 4;
        const Slot own_slot{__shfl_sync(kAllLanes, slot.block, own),
                            __shfl_sync(kAllLanes, slot.offset, own)};
        const RowReader<Codec> reader(stored_of(view, warp), view.frame(), own_slot,
                                      view.kv_head());
        put(reader, side_of(warp), first_token(warp) + own);
      }
    }
  }

  // All loads come before any store, which the compiler could not move them past.
  template <class Reader>
  KVX_INLINE void put(const Reader& reader, int side, int token) const {
    uint4 pairs[Dim / 32];
    KVX_UNROLL
    for (int i = 0; i < Dim / 32; ++i) pairs[i] = reader.read(32 * i + 8 * lane_in_quad());
    uint8_t* const row = rows(side) + token * kRowStride + 16 * lane_in_quad();
    KVX_UNROLL
    for (int i = 0; i < Dim / 32; ++i) store(row + 64 * i, pairs[i]);
    if (lane_in_quad() == 0) factors(side ? kValueScales : kKeyScales)[token] = reader.scale;
    if (lane_in_quad() == 1 && side) factors(kValueLogs)[token] = log_of_scale(reader.scale);
  }

  uint8_t* const start_;
};

}  // namespace kvx::cuda
