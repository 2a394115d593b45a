#pragma once

#include <cstdint>
#include <vector>

#include "backend/jobs.h"
#include "backend/packing.h"
#include "metal/kernels.h"
#include "metal/stream.h"

namespace kvx::metal {

// Cuts attention into units of query rows and tasks of tokens, and launches them.
class AttentionRunner {
 public:
  // Plans the job, and gets its kernels and its scratch memory.
  void prepare(const AttendJob& job);
  void run(const AttendJob& job, Stream& stream);

 private:
  // Units of one size that are launched together, and share the scratch memory.
  struct Wave {
    int rows, heads;
    AttentionKernels kernels;
    size_t first_unit, first_task;
    int32_t units = 0, tasks = 0;
    double products = 0;
  };

  void add_segment(const AttendJob& job, int32_t index, int rows);
  void add_unit(const AttendJob& job, int rows, int heads, Unit unit, int64_t parts);

  std::vector<Unit> units_;
  std::vector<Task> tasks_;
  std::vector<Wave> waves_;
  PackedTables tables_;
  Object scratch_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace kvx::metal
