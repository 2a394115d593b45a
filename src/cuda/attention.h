// Splitting an attention job into blocks, and launching them.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "cuda/tables.h"

namespace kvx::cuda {

// Why the GPU's shared memory is too small for such keys and values, or nothing.
std::string why_no_attention(const Gpu& gpu, const StoredRows& keys, const StoredRows& values);

// Fills in all arguments but the tables and those that Schedule::run adds.
AttendArguments attend_arguments(Work& work, const AttendJob& job);

// A job's tasks. Its segments' lengths only guide the split: the kernels go by the tables.
class Schedule {
 public:
  // It needs the GPU's context. With `weighs`, the tasks add to the importance instead.
  void make(const Gpu& gpu, const AttendJob& job, bool weighs = false);

  // What `run` needs a copy of on the GPU.
  std::span<const std::byte> bytes() const { return bytes_; }
  int64_t partial_bytes() const { return partial_bytes_; }
  void run(Work& work, AttendArguments arguments, const void* copy, float* partials) const;
  // This one uploads the copy and allocates the partials.
  void run(Work& work, Uploads& uploads, const AttendArguments& arguments) const;

 private:
  struct Variant {
    CUfunction kernel;
    AttentionShape shape;
    int64_t shared_bytes;
  };
  // Tasks that share one launch.
  struct Wave {
    Variant variant;
    int heads, unit_rows;
    int64_t first_task, first_unit, tasks = 0, units = 0;
  };

  // The segments that one kernel serves with one grid, wherever they are in the batch.
  struct Kind {
    Wave wave;
    std::vector<int32_t> segments;
  };

  std::vector<Kind> sort_into_kinds(const Gpu& gpu, const AttendJob& job) const;
  void add_kind(const Gpu& gpu, const AttendJob& job, const Kind& kind);
  Variant variant_for(const Gpu& gpu, const AttendJob& job, int64_t rows) const;
  void add_unit(const Wave& kind, int64_t task_bytes, Task task);

  bool weighs_ = false;
  std::vector<Wave> waves_;
  std::vector<Task> tasks_;
  std::vector<int32_t> units_;
  std::vector<std::byte> bytes_;
  int64_t partial_bytes_ = 0;
};

}  // namespace kvx::cuda
