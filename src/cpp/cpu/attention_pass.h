#pragma once

#include <cstdint>
#include <vector>

#include "backend/jobs.h"
#include "cpu/kernels.h"
#include "cpu/workspace.h"

namespace kvx::cpu {

// Cuts attention jobs into tasks and runs them on the threads. It keeps its memory between jobs.
class AttentionPass {
 public:
  // Gets the memory, so that `run` on the same job cannot fail.
  void prepare(const Kernels& kernels, const AttendJob& job);
  void run(const Kernels& kernels, const AttendJob& job) noexcept;
  int64_t workspace_bytes() const { return partials_.bytes() + scratch_.bytes(); }

 private:
  // A task, and its place among those that share its rows and split its tokens.
  struct Piece {
    Task task;
    int part, parts;
    int64_t partials;  // offset in partials_ of part 0, if there are several
    int counter;       // index in unfinished_
  };

  // Plans the segments from `next` on that make one wave, and gets its memory. Returns its end.
  size_t plan_wave(const Kernels& kernels, const AttendJob& job, size_t next);
  void plan(const AttendJob& job, const Segment& segment, int64_t wanted_tasks);
  void launch(const Kernels& kernels, const AttendJob& job);

  int threads_ = 1;
  double tasks_per_work_ = 0;
  bool one_wave_ = false;
  int64_t worker_floats_ = 0;
  std::vector<Piece> pieces_;
  std::vector<int> unfinished_;
  int64_t partial_floats_ = 0;
  Workspace partials_;
  Workspace scratch_;
};

}  // namespace kvx::cpu
