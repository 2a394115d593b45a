// What the machine itself can do: the ceilings that the kernels are measured against.
#include <cstdint>
#include <cstring>

#ifdef __AVX512F__
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
using Words = uint64_t __attribute__((vector_size(kVectorBytes)));
using Floats = float __attribute__((vector_size(kVectorBytes)));

// The xor of all 8-byte words. Each thread reads `streams` runs at once, as one may not be enough
// to keep memory busy. `bytes` is a multiple of 64 * threads * streams.
extern "C" uint64_t read_bytes(const char* data, int64_t bytes, int threads, int streams) {
  uint64_t result = 0;
  const int64_t run = bytes / threads / streams;
#pragma omp parallel for num_threads(threads) reduction(^ : result)
  for (int thread = 0; thread < threads; ++thread) {
    Words sum = {};
    for (int64_t at = 0; at < run; at += 64) {
      for (int stream = 0; stream < streams; ++stream) {
        const char* const line = data + (thread * streams + stream) * run + at;
        __builtin_prefetch(line + 2048);
        for (int part = 0; part < 64; part += kVectorBytes) {
          Words words;
          std::memcpy(&words, line + part, sizeof words);
          sum ^= words;
        }
      }
    }
    for (int lane = 0; lane < kVectorBytes / 8; ++lane) result ^= sum[lane];
  }
  return result;
}

extern "C" void copy_bytes(char* to, const char* from, int64_t bytes, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    const int64_t begin = bytes * thread / threads, end = bytes * (thread + 1) / threads;
    std::memcpy(to + begin, from + begin, end - begin);
  }
}

// Does `count` float32 multiply-adds in registers.
extern "C" float multiply_add(int64_t count, int threads) {
  constexpr int kChains = kVectorBytes == 32 ? 12 : 24, kLanes = kVectorBytes / 4;
  static volatile float unknown = 0.5f;
  float result = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : result)
  for (int thread = 0; thread < threads; ++thread) {
    const Floats factor = Floats{} + unknown;
    Floats chains[kChains];
    for (int i = 0; i < kChains; ++i) chains[i] = factor + static_cast<float>(i);
    for (int64_t left = count / threads / kChains / kLanes; left > 0; --left) {
#pragma GCC unroll 24
      for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + factor;
    }
    for (int i = 1; i < kChains; ++i) chains[0] += chains[i];
    for (int lane = 0; lane < kLanes; ++lane) result += chains[0][lane];
  }
  return result;
}
