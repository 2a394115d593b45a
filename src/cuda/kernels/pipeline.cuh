// Streams a task's codes through shared memory, `Tokens` at a time: the pieces of their keys, then
// those of their values. While a block works on one piece, the next kStages - 1 are on their way.
#pragma once

#include "cuda/kernels/products.cuh"
#include "cuda/kernels/task_view.cuh"

namespace kvx::cuda {

// The values [first, end) of each row.
struct Slice {
  int first, end;
};

template <int Tokens>
class Pipeline {
 public:
  KVX_INLINE Pipeline(const TaskView& view, const Stretch& stretch, Slice slice, uint8_t* stages)
      : view_(view),
        job_(view.job),
        stretch_(stretch),
        head_(view.kv_head()),
        end_value_(slice.end),
        stages_(stages),
        first_value_piece_(slice.first / job_.value_piece.values),
        left_(stretch.size()) {
    find_slots();
    KVX_NO_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
  }

  // All threads call it together, for each piece in turn. `index` counts within the keys or the
  // slice.
  template <bool OfValues>
  KVX_INLINE Piece next(int index, int first_token) {
    await_copies<kStages - 2>();
    __syncthreads();  // this piece has arrived, and all warps are done with the one before
    fetch(stage_ == 0 ? kStages - 1 : stage_ - 1);
    const PieceArgument& piece = OfValues ? job_.value_piece : job_.key_piece;
    uint8_t* const stage = stages_ + stage_ * view_.wave.stage_bytes;
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    const int skew = OfValues ? skew_of(job_.values, piece, first_value_piece_ + index)
                              : skew_of(job_.keys, piece, index);
    return {stage + 4 * Tokens + first_token * piece.stride + skew, piece.stride,
            reinterpret_cast<const uint32_t*>(stage) + first_token};
  }

 private:
  // Eight threads copy a token's piece, so a warp reads four runs of 128 bytes.
  static constexpr int kTokensAtOnce = kThreads / 8, kPasses = Tokens / kTokensAtOnce;

  KVX_INLINE int skew_of(const StoredArgument& stored, const PieceArgument& piece,
                         int index) const {
    const unsigned head = head_ * static_cast<unsigned>(stored.head_stride);
    return piece.skewed ? static_cast<int>((head + index * piece.bytes) % 16) : 0;
  }

  KVX_INLINE void fetch(int stage) {
    if (left_ > 0) {
      uint8_t* const to = stages_ + stage * view_.wave.stage_bytes;
      if (at_values_) {
        copy_piece(job_.values, job_.value_piece, to);
      } else {
        copy_piece(job_.keys, job_.key_piece, to);
      }
      ++index_;
      if (!at_values_ && index_ * job_.key_piece.values >= job_.keys.dim) {
        at_values_ = true;
        index_ = first_value_piece_;
      }
      if (at_values_ && index_ * job_.value_piece.values >= end_value_) {
        at_values_ = false;
        index_ = 0;
        left_ -= Tokens;
        find_slots();  // now, so that the table has been read when it is needed
      }
    }
    close_copies();
  }

  KVX_INLINE void find_slots() {
    if (left_ <= 0) return;
    KVX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int offset = pass * kTokensAtOnce + static_cast<int>(threadIdx.x / 8);
      slots_[pass] = view_.slot_of_token(stretch_.token(left_, offset));
    }
  }

  KVX_INLINE Slot slot_in(int wanted) const {
    Slot slot = slots_[0];
    KVX_UNROLL
    for (int pass = 1; pass < kPasses; ++pass) slot = pass == wanted ? slots_[pass] : slot;
    return slot;
  }

  KVX_INLINE void copy_piece(const StoredArgument& stored, const PieceArgument& piece,
                             uint8_t* stage) const {
    if (is_centred(stored)) return decode_piece(stored, piece, stage);
    const int start = piece.start + index_ * piece.bytes;
    const int begin = start - skew_of(stored, piece, index_);
    const int bytes = lesser(start + piece.bytes, stored.row_bytes) - begin;
    const int member = threadIdx.x % 8;
    const int token = threadIdx.x / 8;
    uint8_t* const rows = stage + 4 * Tokens + token * piece.stride;
    if (piece.unit == 16) {
      // No piece is longer than 256 bytes.
      const uint8_t* const head = codes_at(stored, {0, 0}, head_) + (begin + 16 * member);
      KVX_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint8_t* const from = head + slot_offset(stored, slots_[pass]);
        uint8_t* const to = rows + pass * kTokensAtOnce * piece.stride + 16 * member;
        if (16 * member < bytes) start_copy<16>(to, from);
        if (16 * member + 128 < bytes) start_copy<16>(to + 128, from + 128);
      }
    } else {
      KVX_NO_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint8_t* const row = codes_at(stored, slot_in(pass), head_);
        uint8_t* const to = rows + pass * kTokensAtOnce * piece.stride;
        KVX_NO_UNROLL
        for (int i = piece.unit * member; i < bytes; i += 8 * piece.unit) {
          if (piece.unit == 4) {
            start_copy<4>(to + i, row + begin + i);
          } else {
            store(to + i, row[begin + i]);
          }
        }
        if (member < piece.start) stage[4 * (pass * kTokensAtOnce + token) + member] = row[member];
      }
    }
    if (stored.scales && member < kPasses) {
      start_copy<4>(stage + 4 * (member * kTokensAtOnce + token),
                    scale_at(stored, slot_in(member), head_));
    }
  }

  // A centred row has no bytes of its own to copy, so it is staged as floats.
  KVX_INLINE void decode_piece(const StoredArgument& stored, const PieceArgument& piece,
                               uint8_t* stage) const {
    const uint8_t* const frame = view_.frame();
    const int first = index_ * piece.values;
    const int count = lesser(piece.values, stored.dim - first);
    KVX_NO_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const Kv4::Row row = Kv4::row_in(stored.codes, stored.cohorts, frame,
                                       slot_number(stored, slot_in(pass)), head_);
      uint8_t* const to =
          stage + 4 * Tokens + (pass * kTokensAtOnce + threadIdx.x / 8) * piece.stride;
      KVX_NO_UNROLL
      for (int i = threadIdx.x % 8; i < count; i += 8) store(to + 4 * i, row.value(first + i));
    }
  }

  const TaskView& view_;
  const AttendArguments& job_;
  const Stretch& stretch_;
  const int head_;
  const int end_value_;
  uint8_t* const stages_;
  const int first_value_piece_;
  int stage_ = 0;
  // The next piece to fetch.
  int left_;  // the tokens still to fetch
  int index_ = 0;
  bool at_values_ = false;
  Slot slots_[kPasses] = {};
};

}  // namespace kvx::cuda
