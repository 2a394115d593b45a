#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/isa/prelude.h"

KVX_BEGIN_TARGET("avx2,fma,f16c")
#define KVX_ISA avx2
#include "cpu/isa/avx2.h"
#include "cpu/isa/x86.h"

namespace kvx::avx2 {

// This is in assembly, so that the compiler may use no newer instruction anywhere else.
struct Vnni {
  KVX_INLINE static Ints add(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
    return sums;
  }
};

}  // namespace kvx::avx2
KVX_END_TARGET

namespace kvx::cpu {
extern const Kernels avx2_kernels = avx2::make_kernels<avx2::kPlainVariant>("avx2");
extern const Kernels avx_vnni_kernels =
    avx2::make_kernels<avx2::kVnniVariant<avx2::Vnni>>("avx-vnni");
}  // namespace kvx::cpu
#endif
