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
