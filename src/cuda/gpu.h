// One GPU: its limits, its kernels, and its context, which is the one that the CUDA runtime uses.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "cuda/allocator.h"
#include "cuda/driver.h"
#include "cuda/kernels/arguments.h"
#include "cuda/marks.h"

namespace kvx::cuda {

// clang-format off
#define KVX_KERNELS(X)                                                                         \
  X(store_tokens) X(gather_tokens) X(move_slots) X(copy_tensor) X(decode) X(decode_wide)       \
  X(decode_tall) X(prefill) X(weigh_tokens) X(finish) X(merge_results) X(make_anchors)         \
  X(make_weights) X(score_blocks) X(pick_blocks) X(store_rows) X(copy_rows) X(accept_drafts)   \
  X(describe_sequences) X(rotate_rows) X(read_all) X(move_centred) X(turn_queries)             \
  X(decode_64) X(prefill_float16_64) X(prefill_bfloat16_64) X(prefill_converted_64)            \
  X(decode_128) X(prefill_float16_128) X(prefill_bfloat16_128) X(prefill_converted_128)        \
  X(decode_256) X(prefill_float16_256) X(prefill_bfloat16_256) X(prefill_converted_256)
// clang-format on

struct Kernels {
#define KVX_DECLARE(name) CUfunction name = nullptr;
  KVX_KERNELS(KVX_DECLARE)
#undef KVX_DECLARE
};

// A Gpu is never destroyed, as tensors may outlive the static destructors.
struct Gpu {
  explicit Gpu(int number);
  DLDevice device() const { return {kDLCUDA, index}; }

  const int index;
  CUdevice handle = 0;
  CUcontext context = nullptr;
  std::string name;
  int multiprocessors = 0;
  int shared_bytes = 0;  // the most shared memory that one thread block can have
  int64_t memory_bytes = 0;
  int64_t granularity = 0;  // the page size of virtual memory, or 0 if that is not to be used
  bool starts_kernels_early = false;  // see Work::launch_early
  // For memory checkers, each allocation has just the size that was asked for.
  bool allocates_exactly = false;
  Kernels kernels;
  CUstream copies = nullptr;  // for transfers that belong to no caller's stream
  Fault* fault = nullptr;     // in host memory that kernels can write
  Events events;
  Allocator allocator{*this};
};

// While it lives, the GPU's context is this thread's current one. It throws in a forked child.
class InContext {
 public:
  explicit InContext(const Gpu& gpu);
  ~InContext();
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
};

// While it lives, this thread may allocate, free and wait for events although a stream is being
// captured into a graph.
class BesideCapture {
 public:
  BesideCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace kvx::cuda
