// All that the kernels use of the GPU beyond CUDA's built-in functions. It needs sm_80.
#pragma once

#include "base/portable.h"

#define KVX_CALLED __device__ __noinline__
#define KVX_UNROLL _Pragma("unroll")
#define KVX_UNROLL_4 _Pragma("unroll 4")
#define KVX_NO_UNROLL _Pragma("unroll 1")
// Declares a kernel with so few registers that a multiprocessor can hold `blocks` thread blocks.
#define KVX_KERNEL(name, Arguments, blocks) KVX_KERNEL_OF(kThreads, name, Arguments, blocks)
#define KVX_KERNEL_OF(threads, name, Arguments, blocks)         \
  extern "C" __global__ void __launch_bounds__(threads, blocks) \
      name(const __grid_constant__ Arguments job)

namespace kvx::cuda {

KVX_INLINE uint8_t* shared_memory() {
  extern __shared__ __align__(16) uint8_t bytes[];
  return bytes;
}

KVX_INLINE float widen_float16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

KVX_INLINE uint16_t narrow_to_float16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// ---- A *pair* is two 16-bit numbers in a word, with the first in its low half. ----

KVX_INLINE uint32_t float16_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

KVX_INLINE uint32_t bfloat16_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// a * b + c, in pairs of float16.
KVX_INLINE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

KVX_INLINE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// (x & kept) ^ flipped. With two constants, the compiler would take two instructions.
KVX_INLINE uint32_t keep_and_flip(uint32_t x, uint32_t kept, uint32_t flipped) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(bits) : "r"(x), "r"(kept), "r"(flipped));
  return bits;
}

#if __CUDA_ARCH__ >= 890
#define KVX_CONVERTS_FP8
KVX_INLINE uint32_t widen_two_fp8(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#endif

// These two give 0 for a result that is not normal, and take such an argument for 0.
KVX_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

KVX_INLINE float quick_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// ---- The tensor cores ----

// c += a * b, where a and b hold pairs. For the lane 4 * g + t, the pairs of the 16 x 16 matrix a
// start at (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8), and go along its rows. Those of
// the 16 x 8 matrix b start at (2t, g) and (2t + 8, g), and go down. c is as for multiply_add.
template <bool IsBFloat16>
KVX_INLINE void multiply_add_halves(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define KVX_MULTIPLY(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (IsBFloat16) {
    KVX_MULTIPLY("bf16");
  } else {
    KVX_MULTIPLY("f16");
  }
#undef KVX_MULTIPLY
}

// Loads four 8 x 8 matrices of 16-bit numbers from shared memory. Lane 8 * i + r names row r of
// matrix i. Lane 4 * g + t gets each one's pair from (g, 2t) along, or else from (2t, g) down.
template <bool Transposes>
KVX_INLINE void load_matrices(uint32_t (&pairs)[4], const void* row) {
  const auto shared = static_cast<uint32_t>(__cvta_generic_to_shared(row));
#define KVX_LOAD(option)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])             \
               : "r"(shared)                                                                \
               : "memory")
  if constexpr (Transposes) {
    KVX_LOAD(".trans");
  } else {
    KVX_LOAD("");
  }
#undef KVX_LOAD
}

// c += a * b on the tensor cores, which keep the first 19 bits of each factor. For the lane
// 4 * g + t, a is the 16 x 8 matrix at (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4); b is the
// 8 x 8 one at (t, g) and (t + 4, g); c is at (g, 2t), (g, 2t + 1), (g + 8, 2t) and
// (g + 8, 2t + 1).
KVX_INLINE void multiply_add(float (&c)[4], const float (&a)[4], float b0, float b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// The emulator counts these, as a row that is redone would hide a fault of the kernel before.
KVX_INLINE void note_redone_row() {}

// ---- Ordering ----

// From sm_90 on, a kernel may start before the one ahead of it has ended: see Work::launch_early.
// Until it has called the second of these, it may only read what the host has sent.
KVX_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

KVX_INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts a copy of 4 or 16 aligned bytes from global to shared memory.
template <int Bytes>
KVX_INLINE void start_copy(void* to, const void* from) {
  const auto shared = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const auto global = __cvta_generic_to_global(from);
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
  }
}

// Makes a batch of the copies that this thread has started since the last one.
KVX_INLINE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches but the latest `Open`.
template <int Open>
KVX_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Open) : "memory");
}

}  // namespace kvx::cuda
