// A host's own Metal command buffers. docs/metal.md has the rules.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kvx/cache.h"

namespace kvx {

// While it lives, this thread's calls encode their work into `command_buffer` (an
// id<MTLCommandBuffer>) and return without waiting. If that has an open compute encoder, pass it
// too. Results are valid once the command buffer has completed.
class KVX_API ScopedMetalCommands {
 public:
  explicit ScopedMetalCommands(void* command_buffer, void* encoder = nullptr);
  ~ScopedMetalCommands();
  ScopedMetalCommands(const ScopedMetalCommands&) = delete;
  ScopedMetalCommands& operator=(const ScopedMetalCommands&) = delete;

 private:
  struct KVX_PRIVATE State;
  std::unique_ptr<State> state_;
};

// Lists the buffers that the cache's kernels use, for a residency set. Each tensor's `data` is an
// id<MTLBuffer>. A cache on another device has none.
KVX_API std::vector<Tensor> metal_buffers(const Cache& cache);

// Describes the steps for which to compile.
struct CompileOptions {
  int64_t query_heads = 0;
  int64_t queries = 1;  // of each sequence
  bool has_mask = false;
  bool has_softcap = false;
  bool has_alibi = false;
};

// Compiles all the pipelines that such steps need, which each would otherwise do at its first use.
// Other devices have nothing to compile.
KVX_API void compile_pipelines(const Cache& cache, const CompileOptions& options);

}  // namespace kvx
