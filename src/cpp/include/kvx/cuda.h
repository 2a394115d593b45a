// CUDA streams and plans. Calls on a CUDA cache, and `ops` on CUDA tensors, return once their work
// is in the current stream. Their tensors must stay alive and unchanged until that work has run.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "kvx/cache.h"

namespace kvx {

// While it lives, `stream` (a cudaStream_t) is this thread's current one for that GPU. Outside any
// such scope, that is the legacy default stream.
class KVX_API ScopedCudaStream {
 public:
  explicit ScopedCudaStream(void* stream, int device = 0);
  ~ScopedCudaStream();
  ScopedCudaStream(const ScopedCudaStream&) = delete;
  ScopedCudaStream& operator=(const ScopedCudaStream&) = delete;

  // Returns this thread's current stream for that GPU.
  static void* current(int device);

 private:
  void* const stream_;
  const int device_;
  const ScopedCudaStream* const outer_;
};

// Waits for all work on that GPU. Throws std::out_of_range if a kernel met a bad index.
KVX_API void cuda_synchronize(int device = 0);

struct PlanOptions {
  int64_t query_heads = 0;
  int64_t max_tokens = 0;                       // the most that any sequence will hold
  int64_t queries = KVX_DEFAULT_PLAN_QUERIES_;  // the tokens that each sequence gains in a step
};

// A batch's decoding step with all its memory fixed, so that a CUDA graph can capture it.
class KVX_API Plan {
 public:
  // Says why there can be no such plan, or returns nothing if there can.
  static std::optional<std::string> unsupported(const Batch& batch, const PlanOptions& options);
  static int64_t workspace_bytes(const Batch& batch, const PlanOptions& options);
  // Reserves room up to `max_tokens`. Without a `workspace`, it allocates its own.
  Plan(const Batch& batch, const PlanOptions& options, const Tensor* workspace = nullptr);
  ~Plan();
  Plan(Plan&&) noexcept;
  Plan& operator=(Plan&&) noexcept;

  // Gives each sequence its next tokens, which `run` must then fill in every layer. Call it outside
  // capture, on the stream that the step will run on.
  void advance();
  // Stores `options.k` and `options.v`, if given, and attends into `options.out`. All tensors are
  // on the GPU. It allocates nothing and never waits.
  void run(int64_t layer, const Tensor& q, const AttendOptions& options);

 private:
  class KVX_PRIVATE State;
  std::unique_ptr<State> state_;
};

}  // namespace kvx
