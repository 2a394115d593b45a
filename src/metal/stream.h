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

// A caller's tensor, or a pool, as a kernel takes it.
struct Operand {
  Binding binding;
  TensorArgument argument;
  bool borrowed = false;  // whether that is the caller's own memory
};

struct PoolOperand {
  Binding codes, scales;
  PoolArgument argument;
};

// Makes the rows readable by the CPU. The result keeps a copy alive, if that took one.
Tensor move_to_host(TensorRows& rows);

// One cache's pending work, with the small buffers that it reads and the results that it owes.
class Stream {
 public:
  // Memory that lives until the next wait.
  std::pair<Binding, std::byte*> take(int64_t bytes);
  template <class Item>
  Binding upload(std::span<const Item> items) {
    const auto [binding, memory] = take(items.size_bytes());
    if (!items.empty()) std::memcpy(memory, items.data(), items.size_bytes());
    return binding;
  }

  // Host tensors are copied, and so are shared Metal ones of up to `copy_limit` bytes.
  Operand input(const TensorRows& rows, int64_t copy_limit = 0);
  // A host tensor is filled by the next wait that succeeds.
  Operand output(const TensorRows& rows);
  PoolOperand pool(const StoredRows& pool);

  template <class Arguments>
  void launch(void* pipeline, const Arguments& arguments, std::span<const Binding> buffers,
              std::array<int64_t, 3> threadgroups, int threads) {
    ++launches_;
    commands_.launch(
        {pipeline, std::as_bytes(std::span(&arguments, 1)), buffers, threadgroups, threads});
  }

  // Notes that the pending work holds writes that their caller takes as done. If that work fails,
  // the planes are lost: every use throws until `reset`.
  void trust_writes() { trusted_writes_ = true; }
  void lose_planes(const char* reason) noexcept;
  void check_planes() const;
  void reset() noexcept;

  // Runs work that has outputs. If it throws, those tensors may be gone before the next wait.
  template <class Work>
  void owing(const Work& work) {
    try {
      work();
    } catch (...) {
      outputs_.clear();
      throw;
    }
  }
  void use_queue(void* queue) { commands_.use_queue(queue); }
  bool is_shared() const { return commands_.is_shared(); }
  // In the host's queue, waits for what the host has committed.
  void catch_up() {
    if (is_shared()) commands_.touch(), wait();
  }
  void submit() noexcept { commands_.submit(); }
  void wait();
  // Whether so much is pending that it should run before more is added.
  bool is_full() const;

 private:
  struct Chunk {
    Object buffer;
    std::byte* memory;
    int64_t size;
  };

  Operand absent();
  // Room for a compact copy of the tensor, and that copy as a host tensor.
  std::pair<Operand, Tensor> stand_in(const Tensor& tensor, int64_t type);
  void recycle() noexcept;

  std::vector<Chunk> chunks_;
  int64_t chunk_used_ = 0;  // of the last
  int64_t taken_ = 0;
  int64_t launches_ = 0;
  std::vector<std::pair<Tensor, Tensor>> outputs_;  // to, from
  bool trusted_writes_ = false;
  bool lost_ = false;
  char loss_[400] = {};  // so that noting one cannot fail
  Commands commands_;    // last, as it waits for the work that uses the rest
};

}  // namespace kvx::metal
