// One cache's pending work on the GPU, and the way of a caller's tensors into its kernels.
#pragma once

#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/jobs.h"
#include "metal/gpu.h"
#include "metal/kernels.h"

namespace kvx::metal {

// A caller's tensor as a kernel takes it.
struct Operand {
  Binding binding;
  TensorArgument argument;
  bool is_callers_memory = false;  // or else a staged copy
};

// A layer's stored keys, or values, as a kernel takes them.
struct StoredOperand {
  Binding codes;
  Binding scales;
  StoredArgument argument;
};

// Points the rows at memory that the CPU can read. If that is a copy, the result keeps it alive.
Tensor point_to_host(TensorRows& rows);

// Collects launches until a wait. It keeps the staging memory that they use, and knows which host
// tensors are still to get their results.
class Stream {
 public:
  // Returns staging memory, for the GPU and for the host, that lives until the next wait.
  std::pair<Binding, std::byte*> allocate(int64_t bytes);
  template <class Item>
  Binding upload(std::span<const Item> items) {
    const auto [binding, memory] = allocate(items.size_bytes());
    if (!items.empty()) std::memcpy(memory, items.data(), items.size_bytes());
    return binding;
  }

  // A host tensor is staged as a copy, and so is a shared Metal one of up to `copy_limit` bytes.
  Operand input(const TensorRows& rows, int64_t copy_limit = 0);
  // A host tensor is filled by the next wait that succeeds.
  Operand output(const TensorRows& rows);
  StoredOperand stored(const StoredRows& stored);

  template <class Arguments>
  void launch(void* pipeline, const Arguments& arguments, std::span<const Binding> buffers,
              std::array<int64_t, 3> threadgroups, int threads) {
    ++launches_;
    commands_.launch({.pipeline = pipeline,
                      .arguments = std::as_bytes(std::span(&arguments, 1)),
                      .buffers = buffers,
                      .threadgroups = threadgroups,
                      .threads = threads});
  }

  // Calls encode(), which may use `output`. If it throws, the outputs are forgotten, as their
  // tensors may be gone by the next wait.
  template <class Encode>
  void with_outputs(const Encode& encode) {
    try {
      encode();
    } catch (...) {
      outputs_.clear();
      throw;
    }
  }

  void submit() noexcept { commands_.submit(); }
  // Runs the pending work and fills its outputs. Throws DeviceError if the work fails.
  void wait();
  // Whether so much is pending that it should run before more is added.
  bool is_full() const;

  void use_queue(void* queue) { commands_.use_queue(queue); }
  bool is_in_host_queue() const { return commands_.is_in_host_queue(); }
  // Waits for what the host program has committed to its queue, if the cache uses that queue.
  void wait_for_host_queue();

  // Notes that the pending work holds writes that their caller takes as done, so that the planes
  // are lost if that work fails.
  void note_unawaited_writes() { has_unawaited_writes_ = true; }
  // Once the planes are lost, check_planes and wait throw until `reset`.
  void lose_planes(const char* reason) noexcept;
  void check_planes() const;
  void reset() noexcept;

 private:
  struct Chunk {
    Object buffer;
    std::byte* memory;
    int64_t size;
  };
  // Staging memory for a row-major copy of a tensor, as the GPU and as the host see it.
  struct StagedTensor {
    Operand operand;
    Tensor on_host;
  };
  struct Output {
    Tensor callers;
    Tensor staged;
  };

  Operand absent_operand();
  StagedTensor stage(const Tensor& like);
  void forget_finished_work() noexcept;

  std::vector<Chunk> chunks_;  // of staging memory
  int64_t last_chunk_used_ = 0;
  int64_t staged_bytes_ = 0;
  int64_t launches_ = 0;
  std::vector<Output> outputs_;
  bool has_unawaited_writes_ = false;
  bool are_planes_lost_ = false;
  // A fixed array needs no allocation, so noting a loss cannot fail.
  char loss_reason_[400] = {};
  // This member is last because its destructor waits for the work that uses the others.
  Commands commands_;
};

}  // namespace kvx::metal
