#ifdef __x86_64__
// GCC 12 warns about the deliberately undefined operands in its own AVX-512 intrinsics.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "cpu/isa/prelude.h"

KVX_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#define KVX_ISA avx512
#define KVX_VECTOR_REGISTER "+v"
#include "cpu/isa/avx512.h"
#include "cpu/isa/x86.h"

namespace kvx::avx512 {

// This is in assembly, so that the compiler may use no newer instruction anywhere else.
struct Vnni {
  KVX_INLINE static Ints add(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sums;
  }
};

}  // namespace kvx::avx512
KVX_END_TARGET

namespace kvx::cpu {
extern const Kernels avx512_kernels = avx512::make_kernels<avx512::kPlainVariant>("avx512");
extern const Kernels avx512_vnni_kernels =
    avx512::make_kernels<avx512::kVnniVariant<avx512::Vnni>>("avx512-vnni");
}  // namespace kvx::cpu
#endif
