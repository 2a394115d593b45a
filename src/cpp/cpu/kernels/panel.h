// The prefill kernel's inner loop: a register-blocked product of a matrix and a *panel*, whose
// rows lie in the lanes.
#pragma once

#include "cpu/kernels/task.h"

namespace kvx::KVX_ISA {

inline constexpr int kPanel = kPanelVectors * kLanes;

// Prefetches rows at the pace of the products, as a burst of requests would be dropped.
class RowLookahead {
 public:
  // Over `work` multiply-adds of vectors, fetches `bytes` at `offset` in each of `count` slots.
  void aim(const std::byte* const* slots, int count, int64_t offset, int64_t bytes, int64_t work) {
    next_ = slots;
    end_ = slots + count;
    offset_ = offset;
    bytes_ = bytes % 64 == 0 ? bytes : bytes + 63;
    interval_ = work / (count + 1);
    credit_ = 0;
  }

  KVX_INLINE void pace(int64_t work) {
    for (credit_ += work; credit_ >= interval_ && next_ != end_; credit_ -= interval_) {
      prefetch(*next_++ + offset_, bytes_);
    }
  }

 private:
  const std::byte* const* next_ = nullptr;
  const std::byte* const* end_ = nullptr;
  int64_t offset_ = 0;
  int64_t bytes_ = 0;
  int64_t interval_ = 0;  // the work between two rows
  int64_t credit_ = 0;    // the work since the last row
};

// out[i][row] (+)= the sum over k < depth of factors[i * i_stride + k * k_stride] * panel[k][row],
// for i < kCount.
template <int kCount, bool kAdd>
KVX_INLINE void multiply_block(const float* factors, int64_t i_stride, int64_t k_stride,
                               const float* panel, int depth, float* out) {
  Floats sums[kCount][kPanelVectors] = {};
  KVX_PRAGMA(GCC unroll 2)
  for (int k = 0; k < depth; ++k, panel += kPanel, factors += k_stride) {
    Floats rows[kPanelVectors];
    KVX_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) rows[v] = load(panel + v * kLanes);
    KVX_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Floats factor = splat(factors[i * i_stride]);
      KVX_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) sums[i][v] = mul_add(factor, rows[v], sums[i][v]);
    }
  }
  KVX_UNROLL
  for (int i = 0; i < kCount * kPanelVectors; ++i) {
    const Floats sum = sums[i / kPanelVectors][i % kPanelVectors];
    store(out + i * kLanes, kAdd ? sum + load(out + i * kLanes) : sum);
  }
}

// The same for i < count, which is even. Its work is count * depth.
template <bool kAdd>
KVX_INLINE void multiply(const float* factors, int64_t i_stride, int64_t k_stride, int count,
                         const float* panel, int depth, float* out, RowLookahead& lookahead) {
  // Blocks of 2 have too few sums in flight, so two of 4 replace one of 6 and one of 2.
  const int narrow = kPanelDepth == 6 && count > 6 && count % 6 == 2 ? 8 : 0;
  int i = 0;
  for (; i + kPanelDepth <= count - narrow; i += kPanelDepth) {
    lookahead.pace(kPanelDepth * depth);
    multiply_block<kPanelDepth, kAdd>(factors + i * i_stride, i_stride, k_stride, panel, depth,
                                      out + i * kPanel);
  }
  lookahead.pace((count - i) * depth);
  for (; kPanelDepth > 4 && i + 4 <= count; i += 4) {
    multiply_block<4, kAdd>(factors + i * i_stride, i_stride, k_stride, panel, depth,
                            out + i * kPanel);
  }
  if (i < count) {
    multiply_block<2, kAdd>(factors + i * i_stride, i_stride, k_stride, panel, depth,
                            out + i * kPanel);
  }
}

}  // namespace kvx::KVX_ISA
