// The way of tables and of a caller's tensors into the kernels, and of results back to the host.
#pragma once

#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "backend/jobs.h"
#include "metal/commands.h"
#include "metal/kernels.h"

namespace kvx::metal {

// A caller's tensor as a kernel takes it.
struct Operand {
  Binding binding;
  TensorArgument argument;
  bool is_callers_memory = false;  // or else a staged copy

  bool is_given() const { return argument.type != kAbsent; }
};

// A layer's stored keys, or values, as a kernel takes them.
struct StoredOperand {
  Binding codes;
  Binding scales;
  StoredArgument argument;
};

// Memory that the host and the GPU share. A piece is reused once no Binding holds its buffer.
class Staging {
 public:
  std::pair<Binding, std::byte*> allocate(int64_t bytes);
  template <class Item>
  Binding upload(std::span<const Item> items) {
    auto [binding, memory] = allocate(items.size_bytes());
    if (!items.empty()) std::memcpy(memory, items.data(), items.size_bytes());
    return std::move(binding);
  }
  // Metal wants a buffer for every argument, used or not.
  Binding unused();

  // A host tensor is staged as a copy, and so is a shared Metal one of up to `copy_limit` bytes.
  Operand input(const TensorRows& rows, int64_t copy_limit = 0);
  // A host tensor is filled by fill_outputs.
  Operand output(const TensorRows& rows);
  StoredOperand stored(const StoredRows& stored);

  bool has_outputs() const { return !outputs_.empty(); }
  void fill_outputs();
  void forget_outputs() noexcept { outputs_.clear(); }

  // The size of the buffers that are in use.
  int64_t used_bytes() const;
  std::vector<Object> buffers() const;
  // Drops the buffers that are not in use, until at most so many bytes of them are left.
  void trim(int64_t kept_bytes) noexcept;

 private:
  struct Chunk {
    Object buffer;
    std::byte* memory;
    int64_t size;
    int64_t used = 0;

    bool is_free() const;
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

  Operand absent() { return {.binding = unused(), .argument = {.type = kAbsent}}; }
  StagedTensor stage(const Tensor& like);

  std::vector<Chunk> chunks_;
  Object unused_;
  std::vector<Output> outputs_;
};

// Points the rows at memory that the CPU can read. If that is a copy, the result keeps it alive.
Tensor point_to_host(TensorRows& rows);

}  // namespace kvx::metal
