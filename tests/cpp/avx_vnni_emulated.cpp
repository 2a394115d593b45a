// The shipped AVX-VNNI kernels, on a CPU with AVX2, and with their one newer instruction in
// software.
#ifdef __x86_64__
#include <immintrin.h>

#include "cpu/isa/prelude.h"

// Unrolling would only take longer to compile.
#undef KVX_UNROLL
#define KVX_UNROLL

KVX_BEGIN_TARGET("avx2,fma,f16c")
#define KVX_ISA avx_vnni_emulated
#include "cpu/isa/avx2.h"
#include "cpu/isa/x86.h"
#include "software_vnni.h"
KVX_END_TARGET

namespace kvx::cpu {
using namespace avx_vnni_emulated;
extern const Kernels avx_vnni_emulated_kernels =
    make_kernels<kVnniVariant<SoftwareVnni>>("avx-vnni-emulated");
}  // namespace kvx::cpu
#endif
