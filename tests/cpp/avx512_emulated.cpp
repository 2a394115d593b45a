// The shipped AVX-512 source, with its intrinsics written out lane by lane from Intel's
// definitions, so that the kernels are tested at 16 lanes on CPUs that have fewer.
#include "cpu/isa/prelude.h"

namespace kvx::avx512_emulated {

template <class Lane, int Count>
using Vector [[gnu::vector_size(sizeof(Lane) * Count)]] = Lane;
using __m128i = Vector<long long, 2>;
using __m256i = Vector<long long, 4>;
using __m512i = Vector<long long, 8>;
using __m512 = Vector<float, 16>;
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

template <class Lane, int Count, class Result, class Make>
[[gnu::noinline]] Result lanes(const Make& make) {
  std::array<Lane, Count> result;
  for (int i = 0; i < Count; ++i) result[i] = make(i);
  return std::bit_cast<Result>(result);
}

template <class Lane, class Source>
Lane lane(const Source& source, int i) {
  return std::bit_cast<std::array<Lane, sizeof source / sizeof(Lane)>>(source)[i];
}

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return lanes<float, 16, __m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
__m512 _mm512_max_ps(__m512 a, __m512 b) {
  return lanes<float, 16, __m512>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
unsigned _mm512_test_epi32_mask(__m512i a, __m512i b) {
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) mask |= ((lane<int32_t>(a, i) & lane<int32_t>(b, i)) != 0) << i;
  return mask;
}
__m512i _mm512_cvtepi8_epi32(__m128i a) {
  return lanes<int32_t, 16, __m512i>([&](int i) { return lane<int8_t>(a, i); });
}
__m512i _mm512_cvtepu8_epi32(__m128i a) {
  return lanes<int32_t, 16, __m512i>([&](int i) { return lane<uint8_t>(a, i); });
}
__m512 _mm512_permutexvar_ps(__m512i indices, __m512 a) {
  return lanes<float, 16, __m512>([&](int i) { return a[lane<int32_t>(indices, i) & 15]; });
}
__m512i _mm512_cvtepi8_epi16(__m256i a) {
  return lanes<int16_t, 32, __m512i>([&](int i) { return lane<int8_t>(a, i); });
}
__m512i _mm512_cvtepu16_epi32(__m256i a) {
  return lanes<int32_t, 16, __m512i>([&](int i) { return lane<uint16_t>(a, i); });
}
__m512 _mm512_cvtph_ps(__m256i a) {
  return lanes<float, 16, __m512>([&](int i) { return float{lane<_Float16>(a, i)}; });
}
__m256i _mm512_cvtps_ph(__m512 a, int) {
  return lanes<_Float16, 16, __m256i>([&](int i) { return static_cast<_Float16>(a[i]); });
}
__m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  const auto product = [&](int i) { return lane<int16_t>(a, i) * lane<int16_t>(b, i); };
  return lanes<int32_t, 16, __m512i>([&](int i) { return product(2 * i) + product(2 * i + 1); });
}
__m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  const auto product = [&](int i) { return lane<uint8_t>(a, i) * lane<int8_t>(b, i); };
  return lanes<int16_t, 32, __m512i>(
      [&](int i) { return std::clamp(product(2 * i) + product(2 * i + 1), INT16_MIN, INT16_MAX); });
}
__m512i _mm512_cvtps_epi32(__m512 a) {
  return lanes<int32_t, 16, __m512i>(
      [&](int i) { return std::abs(a[i]) < 0x1p31f ? std::lrint(a[i]) : INT32_MIN; });
}
__m256i _mm256_set_m128i(__m128i high, __m128i low) {
  return __m256i{low[0], low[1], high[0], high[1]};
}

}  // namespace kvx::avx512_emulated

// Unrolling vectors that the CPU lacks would take minutes to compile.
#undef KVX_UNROLL
#define KVX_UNROLL
#undef KVX_INLINE
#define KVX_INLINE inline

#define KVX_ISA avx512_emulated
#include "cpu/isa/avx512.h"
#include "cpu/isa/x86.h"
#include "software_vnni.h"

namespace kvx::cpu {
using namespace avx512_emulated;
extern const Kernels avx512_emulated_kernels = make_kernels<kPlainVariant>("avx512-emulated");
extern const Kernels avx512_vnni_emulated_kernels =
    make_kernels<kVnniVariant<SoftwareVnni>>("avx512-vnni-emulated");
}  // namespace kvx::cpu
