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
#include "cpu/isa/avx512.h"
#include "cpu/kernels/all.h"
KVX_END_TARGET

namespace kvx::cpu {
extern const Kernels avx512_kernels = avx512::make_kernels("avx512");
}
#endif
