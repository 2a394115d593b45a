// What the stand-ins for Metal and CUDA share: a block of GPU threads as fibers, and strict memory.
#pragma once

#include <cstddef>
#include <cstdio>
#include <cstdlib>

namespace emulator {

// A broken rule ends the process.
inline void require(bool holds, const char* rule, const char* detail = "") {
  if (holds) return;
  std::fprintf(stderr, "GPU emulator: %s %s\n", rule, detail);
  std::abort();
}

// Large, but finite as a float: the kernels would redo a row that NaN spoils, and hide a race.
inline constexpr int kPoison = 0x4b;

// Poisoned bytes that end where an unreadable page starts, give or take 15.
class GuardedMemory {
 public:
  explicit GuardedMemory(size_t bytes);
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  void poison();

 private:
  size_t size_, mapped_;
  std::byte *mapping_, *data_;
};

// Calls body(thread) in a fiber for each thread. One runs until it must wait, and each group of 32
// runs as far ahead as it can. Callers alternate `reversed`, so that a missing barrier shows in
// either direction. Only one block runs at a time.
void run_block(const char* kernel, unsigned threads, bool reversed, void (*body)(unsigned thread));

// Waits for the rest of the 32 or of the block, who must all come to the same `line`. Those of one
// group must also agree on `progress`.
void wait(bool whole_block, int line, unsigned progress = 0);

}  // namespace emulator
