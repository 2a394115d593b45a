// A stand-in for a Metal GPU, for tests alone. It is stricter than a real one: work waits until
// someone waits for it, fresh memory is poisoned, and a broken rule ends the process.
#pragma once

#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "shader/link.h"

namespace emulator {

inline void require(bool holds, const char* rule, const char* detail = "") {
  if (holds) return;
  std::fprintf(stderr, "Metal emulator: %s %s\n", rule, detail);
  std::abort();
}

// Bytes that are NaN as floats, and end where an unreadable page starts, give or take 15.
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

// The kernels of a source, or null and the compiler's messages.
const Kernel* compile(const char* source, std::string& errors);

Runtime& runtime();
// One fiber for each GPU thread.
void dispatch(const Kernel& kernel, void* const* buffers, std::array<size_t, 3> threadgroups,
              size_t threads);

}  // namespace emulator
