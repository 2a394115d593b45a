// The 16-bit operands of the tuned kernels, and the softmax whose weights become such operands.
#pragma once

#include "cuda/kernels/finish.cuh"
#include "cuda/kernels/loads.cuh"

namespace kvx::cuda {

// `Codec` is Float16 or BFloat16.
template <class Codec>
struct Halves {
  static constexpr bool kIsBFloat16 = std::is_same_v<Codec, BFloat16>;
  // So many of them add up to a float's first 22 bits.
  static constexpr int kParts = kIsBFloat16 ? 3 : 2;

  KVX_INLINE static uint32_t pair(float first, float second) {
    return kIsBFloat16 ? bfloat16_pair(first, second) : float16_pair(first, second);
  }

  // Each part holds what the parts before it have left of the two numbers.
  KVX_INLINE static void split(float first, float second, uint32_t (&parts)[kParts]) {
    KVX_UNROLL
    for (uint32_t& part : parts) {
      part = pair(first, second);
      first -= kIsBFloat16 ? as_float(part << 16) : from_float16(part);
      second -= kIsBFloat16 ? as_float(part & ~0xffffu) : from_float16(part >> 16);
    }
  }

  KVX_INLINE static void multiply(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    multiply_add_halves<kIsBFloat16>(c, a, b0, b1);
  }

  // The power of 2 by which to divide a query, so that it is well within the range of the operands.
  KVX_INLINE static float unit_for(float greatest_magnitude) {
    constexpr int kTopExponent = kIsBFloat16 ? 0 : 13;
    const int exponent = static_cast<int>(as_bits(greatest_magnitude) >> 23) - kTopExponent;
    return as_float(greater(lesser(exponent, 253), 1) << 23);
  }
};

KVX_INLINE float reciprocal_of_unit(float unit) { return as_float((254u << 23) - as_bits(unit)); }

// The float16 values of a word's bytes 0 and 2, and those of its bytes 1 and 3.
struct Pairs {
  uint32_t even, odd;
};

// A code goes into the low bits of 1024, which has steps of 1.
KVX_INLINE Pairs widen(Int8, uint32_t codes) {
  constexpr uint32_t kZero = 0x64806480;
  return {subtract_pairs(keep_and_flip(codes, 0x00ff00ff, kZero), kZero),
          subtract_pairs(keep_and_flip(codes >> 8, 0x00ff00ff, kZero), kZero)};
}

KVX_INLINE Pairs widen(Fp8, uint32_t codes) {
#ifdef KVX_CONVERTS_FP8
  const uint32_t sorted = __byte_perm(codes, 0, 0x3120);
  return {widen_two_fp8(sorted), widen_two_fp8(sorted >> 16)};
#else
  // As in Fp8::float16_bits, only the code for NaN carries into the exponent's top bit.
  const auto of_high_bytes = [](uint32_t word) {
    constexpr uint32_t kFactors = 0x5c005c00;  // 256
    const uint32_t sizes = word >> 1 & 0x3f803f80;
    const uint32_t bits = (word & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000);
    return multiply_add_pairs(bits, kFactors, 0);
  };
  return {of_high_bytes(codes << 8), of_high_bytes(codes)};
#endif
}

// The same for the high halves of the bytes, less kv4's code for 0. They go into 64, which has
// steps of 1 / 16.
KVX_INLINE Pairs widen_high_nibbles(uint32_t codes) {
  constexpr uint32_t kBase = 0x54005400;
  constexpr uint32_t kZero = kBase + 0x00010001 * static_cast<uint32_t>(16 * Kv4::kZeroCode);
  return {subtract_pairs(keep_and_flip(codes, 0x00f000f0, kBase), kZero),
          subtract_pairs(keep_and_flip(codes >> 8, 0x00f000f0, kBase), kZero)};
}

KVX_INLINE Pairs widen_low_nibbles(uint32_t codes) { return widen_high_nibbles(codes << 4); }

// As in final_score, but a division would call a subroutine, for which registers would spill.
KVX_INLINE float capped(float product, float softcap) {
  return softcap * tanhf(__fdividef(product, softcap));
}

// A weight is multiplied by its values' scale before it becomes an operand. So that the product is
// within float16's range, the reference score goes by each score plus this logarithm of the scale.
KVX_INLINE float log_of_scale(float scale) {
  constexpr float kLimit = 80.0f;
  return fminf(fmaxf(quick_log2(fabsf(scale)), -kLimit), kLimit) * 0.693147181f;
}

// One row's softmax so far, which the four lanes of a quad share. Each has its own part of the
// total.
class RunningSoftmax {
 public:
  // Raises the reference to the quad's greatest, and returns what that leaves of earlier weights.
  KVX_INLINE float raise(float greatest) {
    const float raised = fmaxf(reference_, max_of_lanes<4>(greatest));
    const float keep = quick_exp2((reference_ - raised) * kLog2E);
    reference_ = raised;
    total_ *= keep;
    return keep;
  }

  KVX_INLINE float weigh(float score) {
    const float weight = quick_exp2(fmaf(score - reference_, kLog2E, kHeadroom));
    total_ += weight;
    return weight;
  }

  // Returns the row's state with a total near 1, so that it can be merged with others. Its sums
  // must be multiplied by `factor`.
  KVX_INLINE Softmax settle(float& factor) const {
    constexpr float kUnit = 1.0f / (1 << kHeadroom);
    const float total = sum_of_lanes<1, 4>(total_) * kUnit;
    const float reference = total == 0.0f ? -FLT_MAX : reference_ + __logf(total);
    const float keep = total == 0.0f ? 1.0f : __expf(reference_ - reference);
    factor = keep * kUnit;
    return {reference, total * keep};
  }

 private:
  static constexpr float kLog2E = 1.44269504f;
  // The greatest weight is 2 to this power, so that float16 also holds those of a long, flat tail.
  static constexpr int kHeadroom = 12;

  float reference_ = -FLT_MAX;
  float total_ = 0.0f;
};

}  // namespace kvx::cuda
