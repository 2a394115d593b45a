// All that the kernels use of the GPU beyond CUDA's built-in functions. It needs sm_80.
#pragma once

#include "base/portable.h"

#define KVX_CALLED __device__ __noinline__
#define KVX_UNROLL _Pragma("unroll")
#define KVX_UNROLL_4 _Pragma("unroll 4")
#define KVX_NO_UNROLL _Pragma("unroll 1")
// Declares a kernel with so few registers that a multiprocessor can hold `blocks` thread blocks.
#define KVX_KERNEL(name, Arguments, blocks)                      \
  extern "C" __global__ void __launch_bounds__(kThreads, blocks) \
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
