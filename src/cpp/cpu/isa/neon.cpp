#ifdef __aarch64__
#include <arm_neon.h>

#include "cpu/isa/prelude.h"

#define KVX_ISA neon
#define KVX_LANES 4
#include "cpu/isa/types.h"

// These use only what every 64-bit Arm has, except for those in assembly. portable.cpp says what
// each of these means.
namespace kvx::neon {

inline constexpr int kAccumulators = 16;
inline constexpr int kPanelVectors = 4;
inline constexpr int kPanelDepth = 4;
inline constexpr bool kIntegerDots = true;
inline constexpr bool kIntegerPanels = false;

KVX_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
KVX_INLINE Floats max(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
KVX_INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }

KVX_INLINE Ints load_int8(const std::byte* at) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(uint32x2_t{load<uint32_t>(at), 0}))));
}
KVX_INLINE Shorts load_int8_as_shorts(const std::byte* at) { return vmovl_s8(load<int8x8_t>(at)); }
KVX_INLINE Ints load_uint8(const std::byte* at) {
  return (Ints)vmovl_u16(
      vget_low_u16(vmovl_u8(vreinterpret_u8_u32(uint32x2_t{load<uint32_t>(at), 0}))));
}
KVX_INLINE Shorts load_nibbles(const std::byte* at, int part) {
  const auto pairs = (Shorts)vmovl_u8(load<uint8x8_t>(at + part % 2 * 8));
  return part < 2 ? pairs & 15 : pairs >> 4;
}
Floats look_up(Floats table, Ints indices);
KVX_INLINE Bits widen(Halves values) { return vmovl_u16(values); }
KVX_INLINE Floats from_float16(Halves bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
KVX_INLINE Halves to_float16(Floats values) { return vreinterpret_u16_f16(vcvt_f16_f32(values)); }
KVX_INLINE Ints dot_add(Shorts a, Shorts b, Ints sums) {
  return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(a), vget_low_s16(b)), a, b);
}

KVX_INLINE Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }

// Newer instructions are in assembly, so that the compiler may use none of them anywhere else.
#if defined(__ARM_FEATURE_MATMUL_INT8) && defined(__ARM_FEATURE_FP16_FML)
#define KVX_ALLOW_NEWER ""
#elif defined(__ARM_FEATURE_SVE2)
#define KVX_ALLOW_NEWER ".arch armv8.6-a+fp16+fp16fml+sha3+sve2\n"
#elif defined(__ARM_FEATURE_SVE)
#define KVX_ALLOW_NEWER ".arch armv8.6-a+fp16+fp16fml+sha3+sve\n"
#else
#define KVX_ALLOW_NEWER ".arch armv8.6-a+fp16+fp16fml+sha3\n"
#endif

KVX_INLINE Ints octet_dot_add(Octets a, Octets b, Ints sums) {
  asm(KVX_ALLOW_NEWER "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}

}  // namespace kvx::neon

#include "cpu/kernels/all.h"
// These come after the kernels, which they build on.
#include "cpu/isa/neon_halves.h"
#include "cpu/isa/neon_products.h"

namespace kvx::neon {
inline constexpr Variant kPlainVariant{
    kIntegerLoops<WideningProducts, WideningProducts, WideningProducts, false>, tile_codec<false>};
inline constexpr Variant kDotVariant{kLoopsOf<DotProducts>, tile_codec<true>};
inline constexpr Variant kHalfVariant{kLoopsOf<DotProducts>, half_tile_codec};
inline constexpr Variant kMatrixVariant{kLoopsOf<MatrixProducts>, half_tile_codec};
}  // namespace kvx::neon

namespace kvx::cpu {
extern const Kernels neon_kernels = neon::make_kernels<neon::kPlainVariant>("neon");
extern const Kernels neon_dotprod_kernels = neon::make_kernels<neon::kDotVariant>("neon-dotprod");
extern const Kernels neon_fp16_kernels = neon::make_kernels<neon::kHalfVariant>("neon-fp16");
extern const Kernels neon_i8mm_kernels = neon::make_kernels<neon::kMatrixVariant>("neon-i8mm");
}  // namespace kvx::cpu
#endif
