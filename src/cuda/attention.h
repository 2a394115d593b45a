// Splitting an attention job into blocks, and launching them.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "cuda/tables.h"
#include "cuda/variants.h"

namespace kvx::cuda {

// A job's tasks. Its segments' lengths only guide the split: the kernels go by the tables.
class Schedule {
 public:
  // These three need the GPU's context.
  void make(const Gpu& gpu, JobPair jobs);
  // The tasks add to the importance instead.
  void make_weighing(const Gpu& gpu, const AttendJob& job);
  // For a graph. The segments are as long as they can get, and all have the same rows.
  void make_fixed(const Gpu& gpu, JobPair longest);
  // Splits the same segments by the lengths that they have now. For a graph, only the `bytes`
  // change.
  void split(JobPair jobs);

  // What `run` needs a copy of on the GPU. Kernels write to that, but leave it as it was.
  std::span<const std::byte> bytes() const { return bytes_; }
  int64_t partial_bytes() const { return partial_bytes_; }
  // The arguments have their sources. They `are_from_host` if no kernel has made their tables.
  void run(Work& work, WaveArguments& arguments, const void* copy, float* partials,
           bool are_from_host = true) const;
  // This one uploads the copy and allocates the partials.
  void run(Work& work, Uploads& uploads, WaveArguments& arguments) const;

 private:
  // The segments that one kernel serves with one grid, wherever they are in the batch.
  struct Kind {
    Variant variant;
    int heads;
    int unit_rows = 0;
    int64_t units = 0;
    int64_t tasks_at_once = 0;
    int most_rounds = 8;  // of so many tasks, that splitting may make
    std::vector<int32_t> segments = {};
  };
  // Tasks that share one launch.
  struct Wave {
    size_t kind;
    int64_t first_task, first_unit, first_arrival;
    int64_t tasks = 0, units = 0;
  };
  struct Unit {
    Task task;
    int64_t visible[kSources];  // about how many tokens
  };

  template <class Choose>
  void sort_into_kinds(const Gpu& gpu, JobPair jobs, const Choose& variant_for);
  void list_units(JobPair jobs, const Kind& kind);
  void choose_parts(const Kind& kind);
  void add_unit(size_t kind, int64_t task_bytes, Task task);
  void pack();
  void launch_finish(Work& work, WaveArguments& arguments, const Wave& wave) const;

  std::vector<Kind> kinds_;
  std::vector<Unit> listed_;
  std::vector<Wave> waves_;
  std::vector<Task> tasks_;
  std::vector<int32_t> units_;
  int64_t arrivals_ = 0;
  int64_t fixed_tasks_ = 0;  // of a graph's one wave, or 0
  std::vector<std::byte> bytes_;
  int64_t partial_bytes_ = 0;
};

}  // namespace kvx::cuda
