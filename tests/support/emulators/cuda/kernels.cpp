// The shipped kernels as C++: CUDA's built-in functions, and a stand-in for kernels/hardware.cuh.
#include <immintrin.h>
#include <math.h>  // As in CUDA, its global functions have overloads for float.

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <deque>
#include <source_location>
#include <string_view>
#include <utility>

#include "base/portable.h"
#include "emulator.h"

// The compiler decides what to inline, which keeps this build short.
#undef KVX_INLINE
#define KVX_INLINE inline
#define KVX_CALLED inline
#define KVX_UNROLL _Pragma("GCC unroll 32")
#define KVX_UNROLL_4
#define KVX_NO_UNROLL
#define KVX_KERNEL(name, Arguments, blocks) KVX_KERNEL_OF(kThreads, name, Arguments, blocks)
#define KVX_KERNEL_OF(threads, name, Arguments, blocks)                                    \
  void name(const Arguments& job);                                                         \
  const emulator::Kernel name##_entry = emulator::kernels().emplace_back(emulator::Kernel{ \
      #name, sizeof(Arguments), threads, blocks,                                           \
      [](const void* arguments) { name(*static_cast<const Arguments*>(arguments)); }});    \
  void name(const Arguments& job)

static uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
static float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }

namespace kvx::cuda {
namespace {

using Place = std::source_location;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct Dim {
  unsigned x, y, z;
} threadIdx, blockIdx, blockDim, gridDim;

struct Copy {
  void* to;
  const void* from;
  int bytes, batch;
};

struct Thread {
  unsigned exchanges = 0;
  int batches = 0;
  std::deque<Copy> copies;
} threads[1024];

// What the lanes of a warp offer each other. There are two, so that a fast lane can offer again.
struct Offers {
  uint64_t words[32];
  uint16_t rows[32][8];
  alignas(32) float a[16][8], b[8][8];
  alignas(32) float wide_a[16][16], wide_b[8][16];
} offers[32][2];

struct Running {
  const emulator::Kernel* kernel;
  const void* arguments;
  std::byte* shared;
  size_t shared_bytes;
  int dissent;
  bool has_copied = false;
} running;

// KVX_EMULATOR_SKIP=file:line leaves out one barrier or wait, to show that the tests notice.
bool is_skipped(const Place& place) {
  static const char* const told = std::getenv("KVX_EMULATOR_SKIP");
  return told && (place.file_name() + (":" + std::to_string(place.line()))).ends_with(told);
}

void wait(bool whole_block, const Place& place) {
  const unsigned self = threadIdx.x;
  emulator::wait(whole_block, place.line());
  threadIdx.x = self;
}

Offers& next_offers() { return offers[threadIdx.x / 32][threads[threadIdx.x].exchanges++ % 2]; }

// Returns a function that gives each lane's value.
template <class T>
auto exchange(unsigned mask, T value, const Place& place) {
  emulator::require(mask == 0xffffffff, "only whole warps are emulated");
  uint64_t* const words = next_offers().words;
  std::memcpy(words + threadIdx.x % 32, &value, sizeof value);
  wait(false, place);
  return [words](unsigned lane) {
    T other;
    std::memcpy(&other, words + lane % 32, sizeof other);
    return other;
  };
}

template <class T, class Combine>
T reduce(unsigned mask, T value, const Place& place, Combine combine) {
  const auto of = exchange(mask, value, place);
  for (unsigned lane = 0; lane < 32; ++lane) value = combine(value, of(lane));
  return value;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, Place place = Place::current()) {
  return exchange(mask, value, place)(lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int apart, Place place = Place::current()) {
  return exchange(mask, value, place)(threadIdx.x ^ apart);
}
template <class T>
T __reduce_max_sync(unsigned mask, T value, Place place = Place::current()) {
  return reduce(mask, value, place, [](T a, T b) { return std::max(a, b); });
}
int __any_sync(unsigned mask, int vote, Place place = Place::current()) {
  return __reduce_max_sync(mask, int{vote != 0}, place);
}

void __syncthreads(Place place = Place::current()) {
  if (!is_skipped(place)) wait(true, place);
}
void __syncwarp(Place place = Place::current()) {
  if (!is_skipped(place)) wait(false, place);
}
// Once in a kernel.
int __syncthreads_and(int vote, Place place = Place::current()) {
  running.dissent += !vote;
  wait(true, place);
  return running.dissent == 0;
}
void __threadfence_system() {}
void __threadfence() {}
void note_redone_row() { emulator::counts()["redone rows"] += threadIdx.x % 32 == 0; }
// Kernels never overlap here.
void let_next_kernel_start() {}
void await_earlier_kernels() {}
int atomicAdd(int* at, int value) { return (*at += value) - value; }
float atomicAdd(float* at, float value) { return (*at += value) - value; }
int atomicCAS(int* at, int expected, int value) {
  const int earlier = *at;
  if (earlier == expected) *at = value;
  return earlier;
}

// As the hardware does it, with a rounded product.
float __expf(float x) { return std::exp2(x * 1.44269504f); }
float __fdividef(float a, float b) { return a * (1.0f / b); }
float __logf(float x) { return std::log2(x) * 0.693147181f; }
float flushed(float x) { return std::fabs(x) < FLT_MIN ? 0.0f : x; }
float quick_exp2(float x) { return flushed(std::exp2(x)); }
float quick_log2(float x) { return std::log2(flushed(x)); }
uint32_t keep_and_flip(uint32_t x, uint32_t kept, uint32_t flipped) { return (x & kept) ^ flipped; }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t all = uint64_t{high} << 32 | low;
  const auto byte = [&](int i) {
    return static_cast<uint32_t>(all >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

uint8_t* shared_memory() { return reinterpret_cast<uint8_t*>(running.shared); }
float widen_float16(uint16_t bits) { return _cvtsh_ss(bits); }
uint16_t narrow_to_float16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

// The first two floats are the pair's.
template <bool IsBFloat16 = false>
__m128 floats_of(uint32_t pair) {
  const __m128i bits = _mm_cvtsi32_si128(pair);
  return IsBFloat16 ? _mm_castsi128_ps(_mm_unpacklo_epi16(__m128i{}, bits)) : _mm_cvtph_ps(bits);
}
uint32_t pair_of(__m128 x) { return _mm_cvtsi128_si32(_mm_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

uint32_t float16_pair(float first, float second) { return pair_of(__m128{first, second}); }
uint32_t bfloat16_pair(float first, float second) {
  const auto narrow = [](float x) {
    const uint32_t bits = __float_as_uint(x);
    return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(first) | narrow(second) << 16;
}
uint32_t subtract_pairs(uint32_t a, uint32_t b) { return pair_of(floats_of(a) - floats_of(b)); }
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return pair_of(floats_of(a) * floats_of(b) + floats_of(c));
}

// products(i) gives terms of c[i]. The sum is cut off towards 0, as measurements of tensor cores
// show.
template <class Products>
void accumulate(float (&c)[4], const Products& products) {
  const __m256 sums = _mm256_hadd_ps(_mm256_hadd_ps(products(0), products(1)),
                                     _mm256_hadd_ps(products(2), products(3)));
  const __m256d exact = _mm256_cvtps_pd(_mm256_extractf128_ps(sums, 0)) +
                        _mm256_cvtps_pd(_mm256_extractf128_ps(sums, 1)) +
                        _mm256_cvtps_pd(_mm_loadu_ps(c));
  const __m256d kept = _mm256_castsi256_pd(_mm256_set1_epi64x(-(int64_t{1} << 29)));
  _mm_storeu_ps(c, _mm256_cvtpd_ps(_mm256_and_pd(exact, kept)));
}

// The fragments are those of the PTX manual for mma.m16n8k8 with .tf32.
[[gnu::noinline]] void multiply_add(float (&c)[4], const float (&a)[4], float b0, float b1,
                                    Place place = Place::current()) {
  const auto cut = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); };
  const unsigned group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  Offers& own = next_offers();
  for (int i = 0; i < 4; ++i) own.a[group + i % 2 * 8][member + i / 2 * 4] = cut(a[i]);
  own.b[group][member] = cut(b0);  // transposed
  own.b[group][member + 4] = cut(b1);
  wait(false, place);
  accumulate(c, [&](int i) {
    return _mm256_load_ps(own.a[group + i / 2 * 8]) * _mm256_load_ps(own.b[2 * member + i % 2]);
  });
}

// And these are the manual's for mma.m16n8k16.
template <bool IsBFloat16>
[[gnu::noinline]] void multiply_add_halves(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                           uint32_t b1, Place place = Place::current()) {
  const unsigned group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const auto put = [&](float* row, int half, uint32_t pair) {
    _mm_storel_pi(reinterpret_cast<__m64*>(row + 8 * half + 2 * member),
                  floats_of<IsBFloat16>(pair));
  };
  Offers& own = next_offers();
  for (int i = 0; i < 4; ++i) put(own.wide_a[group + i % 2 * 8], i / 2, a[i]);
  put(own.wide_b[group], 0, b0);  // transposed
  put(own.wide_b[group], 1, b1);
  wait(false, place);
  accumulate(c, [&](int i) {
    const auto* const row = reinterpret_cast<const __m256*>(own.wide_a[group + i / 2 * 8]);
    const auto* const column = reinterpret_cast<const __m256*>(own.wide_b[2 * member + i % 2]);
    return row[0] * column[0] + row[1] * column[1];
  });
}

template <bool Transposes>
[[gnu::noinline]] void load_matrices(uint32_t (&pairs)[4], const void* row,
                                     Place place = Place::current()) {
  const size_t offset = static_cast<const std::byte*>(row) - running.shared;
  emulator::require(offset % 16 == 0 && offset < running.shared_bytes,
                    "a matrix is misaligned or outside shared memory in", running.kernel->name);
  const unsigned group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  // The rows are read before the wait, so that the wait hides no missing barrier.
  Offers& own = next_offers();
  std::memcpy(own.rows[threadIdx.x % 32], row, 16);
  wait(false, place);
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int r, int c) -> uint32_t {
      return Transposes ? own.rows[8 * i + c][r] : own.rows[8 * i + r][c];
    };
    pairs[i] = at(group, 2 * member) | at(group, 2 * member + 1) << 16;
  }
}

// The target is spoiled at once, and filled as late as may be.
template <int Bytes>
void start_copy(void* to, const void* from) {
  const size_t offset = static_cast<std::byte*>(to) - running.shared;
  emulator::require((offset | reinterpret_cast<uintptr_t>(from)) % Bytes == 0 &&
                        offset + Bytes <= running.shared_bytes,
                    "a copy to shared memory is misaligned or outside it in", running.kernel->name);
  running.has_copied = true;
  std::memset(to, emulator::kPoison, Bytes);
  threads[threadIdx.x].copies.push_back({to, from, Bytes, threads[threadIdx.x].batches});
}
void close_copies() { ++threads[threadIdx.x].batches; }
template <int Open>
void await_copies(Place place = Place::current()) {
  Thread& self = threads[threadIdx.x];
  if (is_skipped(place)) return;
  for (; !self.copies.empty() && self.copies[0].batch < self.batches - Open;
       self.copies.pop_front()) {
    std::memcpy(self.copies[0].to, self.copies[0].from, self.copies[0].bytes);
  }
}

}  // namespace
}  // namespace kvx::cuda

#include "cuda/kernels/all.cuh"

std::vector<emulator::Kernel>& emulator::kernels() {
  static auto& all = *new std::vector<Kernel>;
  return all;
}

// Blocks run from the last to the first, as nothing may depend on their order.
void emulator::launch(const Kernel& kernel, const void* arguments, std::array<unsigned, 3> grid,
                      unsigned count, size_t shared_bytes) {
  using namespace kvx::cuda;
  GuardedMemory shared(shared_bytes);
  running = {&kernel, arguments, shared.data(), shared_bytes, 0};
  blockDim = {count, 1, 1};
  gridDim = {grid[0], grid[1], grid[2]};
  for (uint64_t block = uint64_t{grid[0]} * grid[1] * grid[2]; block-- > 0;) {
    blockIdx = {unsigned(block % grid[0]), unsigned(block / grid[0] % grid[1]),
                unsigned(block / grid[0] / grid[1])};
    shared.poison();
    running.dissent = 0;
    run_block(kernel.name, count, block % 2, [](unsigned thread) {
      threadIdx.x = thread;
      threads[thread].exchanges = 0;
      threads[thread].copies.clear();
      running.kernel->run(running.arguments);
    });
    counts()["blocks that copy"] += std::exchange(running.has_copied, false);
  }
}
