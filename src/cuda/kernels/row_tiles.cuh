// How tuned decoding reads a format whose rows are plain codes: float16, bfloat16, int8 or fp8.
// CentredTiles has the same members.
//
// The products take a tile in *patches* of 16 tokens and 32 channels. The order within a sum is
// free, so each format has the order of tokens and channels that costs it least.
#pragma once

#include "cuda/kernels/halves.cuh"
#include "cuda/kernels/tuned_shapes.h"

namespace kvx::cuda {

// Starts a warp's copies of `Tokens` rows to shared memory. Lane l has the slot of token l.
template <int Tokens, int RowBytes>
KVX_INLINE void start_row_copies(const StoredArgument& stored, int head, Slot slot, uint8_t* to) {
  constexpr int kRowLanes = RowBytes < 128 ? RowBytes / 16 : 8;
  constexpr int kRowsAtOnce = kWarp / kRowLanes;
  const int row = lane_index() / kRowLanes;
  const int start = 16 * (lane_index() % kRowLanes);
  const uint8_t* const codes = stored.codes + (head * stored.head_stride + start);
  const int64_t own_offset = slot_offset(stored, slot);
  to += row * (RowBytes + kRowPadding) + start;
  KVX_UNROLL
  for (int first = 0; first < Tokens; first += kRowsAtOnce) {
    const uint8_t* const from = codes + __shfl_sync(kAllLanes, own_offset, first + row);
    KVX_UNROLL
    for (int i = 0; i < RowBytes; i += 16 * kRowLanes) {
      start_copy<16>(to + first * (RowBytes + kRowPadding) + i, from + i);
    }
  }
}

// Where the lane points load_matrices, for 32 bytes of each of 16 rows. The four matrices are the
// quarters of those, and go along the rows first, or else down. The right order saves moves.
KVX_INLINE int quarters_along(int row_stride) {
  return (lane_index() % 8 + lane_index() / 16 * 8) * row_stride + lane_index() / 8 % 2 * 16;
}
KVX_INLINE int quarters_down(int row_stride) {
  return lane_index() % 16 * row_stride + lane_index() / 16 * 16;
}

// Each quad has a number of its row. This gives a lane those of the two rows whose sums it has.
KVX_INLINE float2 for_sums(float of_row) {
  return {__shfl_sync(kAllLanes, of_row, 8 * lane_in_quad()),
          __shfl_sync(kAllLanes, of_row, 8 * lane_in_quad() + 4)};
}

template <class Codec, int Dim>
class RowTiles {
  static constexpr int kCodeBytes = element_bytes(Codec::kCodeType);
  static constexpr bool kHasScales = kCodeBytes == 1;

 public:
  static constexpr DecodeShape kShape{Dim, 8 * kCodeBytes};
  static constexpr int kDim = Dim;
  static constexpr int kTokens = kShape.tokens();
  using Operands = Halves<std::conditional_t<kHasScales, Float16, Codec>>;
  // One number for each of the lane's tokens.
  using Numbers = float[kTokens / 4];

  KVX_INLINE RowTiles(const TaskView& view, float* /*scratch*/)
      : view_(view), head_(view.kv_head()) {}

  KVX_INLINE Reach reach() const { return view_.whole_reach(); }

  // ---- The orders ----

  // The lane's token `i`. Its neighbours in a pair of scores or of weights are i and i + 1.
  KVX_INLINE static int token(int i) { return i / 2 * 8 + 2 * lane_in_quad() + i % 2; }
  // The lane's channel `i` of the four that it has among each 16 of a key.
  KVX_INLINE static int key_channel(int i) {
    if (kHasScales) return 4 * lane_in_quad() + i % 2 * 2 + i / 2;
    return i / 2 * 8 + 2 * lane_in_quad() + i % 2;
  }
  // The channel of the lane's sums in the upper or lower half of a matrix of values.
  KVX_INLINE static int value_channel(int matrix, int half) {
    return 16 * matrix + (kHasScales ? 2 * quad_index() + half : quad_index() + 8 * half);
  }

  // ---- Fetching ----

  // Reads the block table for the tile that the next `fetch` copies.
  KVX_INLINE void locate(const Stretch& stretch, int left) {
    slot_ = view_.slot_of_token(stretch.token(left, lane_index() % kTokens));
  }

  KVX_INLINE void fetch(uint8_t* stage) const {
    fetch_side(view_.job.keys, stage);
    fetch_side(view_.job.values, stage + kSideBytes);
  }

  // ---- Reading a tile that has arrived ----

  template <class Queries>
  KVX_INLINE void meet(const Queries&) {}
  KVX_INLINE void open(const uint8_t* stage, const Stretch&, int /*left*/) { stage_ = stage; }

  // keys[h][s] is the matrix b for the patch's tokens from 8h on and its channels from 16s on.
  KVX_INLINE void read_keys(int first_token, int first_channel, uint32_t (&keys)[2][2][2]) const {
    uint32_t pairs[2][4];
    read_patch<false>(stage_, first_token, first_channel, pairs);
    KVX_UNROLL
    for (int at = 0; at < 8; ++at) keys[at / 2 % 2][at / 4][at % 2] = pairs[at / 4][at % 4];
  }

  // Gives two matrices a, whose rows are channels.
  KVX_INLINE void read_values(int first_token, int first_channel, uint32_t (&values)[2][4]) const {
    read_patch<true>(stage_ + kSideBytes, first_token, first_channel, values);
  }

  // Turns the products of the codes and a query into those of the keys. `unit` is the query's.
  template <class Queries>
  KVX_INLINE void scale_products(Numbers& products, const Queries&, float unit) const {
    KVX_UNROLL
    for (int i = 0; i < kTokens / 4; ++i) products[i] *= kHasScales ? scale(0, i) * unit : unit;
  }

  // What the reference score must reach for a token with this score.
  KVX_INLINE float least_reference(float score, int i) const {
    return kHasScales ? score + log_of_scale(scale(1, i)) : score;
  }

  // Turns the weights of the values into those of their codes.
  KVX_INLINE void scale_weights(Numbers& weights, float /*keep*/) const {
    KVX_UNROLL
    for (int i = 0; kHasScales && i < kTokens / 4; ++i) weights[i] *= scale(1, i);
  }

  // Only a centred format has more to add than its codes.
  KVX_INLINE void add_centre(int /*first_channel*/, float (&)[2][4]) const {}
  KVX_INLINE void add_frame_centre(float (&)[Dim / 16][4]) const {}

 private:
  static constexpr int kRowStride = kShape.row_stride();
  static constexpr int kSideBytes = kShape.side_bytes();
  static constexpr int kScalesAt = kTokens * kRowStride;

  KVX_INLINE void fetch_side(const StoredArgument& stored, uint8_t* to) const {
    start_row_copies<kTokens, Dim * kCodeBytes>(stored, head_, slot_, to);
    if (!kHasScales || lane_index() >= kTokens) return;
    uint8_t* const scale = to + kScalesAt + 4 * lane_index();
    if (stored.scales) {
      start_copy<4>(scale, scale_at(stored, slot_, head_));
    } else {
      store(scale, 1.0f);
    }
  }

  KVX_INLINE float scale(int side, int i) const {
    const float2 two = load<float2>(stage_ + side * kSideBytes + kScalesAt + 4 * token(i & ~1));
    return i % 2 ? two.y : two.x;
  }

  // For each 16 channels, gives two pairs of the first 8 tokens, and two of the others.
  template <bool Transposes>
  KVX_INLINE static void read_patch(const uint8_t* rows, int first_token, int first_channel,
                                    uint32_t (&pairs)[2][4]) {
    rows += first_token * kRowStride + first_channel * kCodeBytes;
    if constexpr (kHasScales) {
      uint32_t words[4];
      load_matrices<Transposes>(words, rows + quarters_down(kRowStride));
      KVX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Pairs widened = widen(Codec{}, words[i]);
        pairs[i / 2][i % 2 * 2] = widened.even;
        pairs[i / 2][i % 2 * 2 + 1] = widened.odd;
      }
    } else {
      load_matrices<Transposes>(pairs[0], rows + quarters_along(kRowStride));
      load_matrices<Transposes>(pairs[1], rows + quarters_along(kRowStride) + 32);
    }
  }

  const TaskView& view_;
  const int head_;
  Slot slot_ = {};
  const uint8_t* stage_ = nullptr;
};

}  // namespace kvx::cuda
