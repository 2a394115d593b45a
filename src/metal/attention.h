#pragma once

#include <cstdint>
#include <vector>

#include "backend/jobs.h"
#include "backend/packing.h"
#include "metal/kernels.h"
#include "metal/stream.h"
#include "metal/transfer.h"

namespace kvx::metal {

// Up to this many queries of a sequence may go to the decode kernel.
inline constexpr int64_t kMostDecodedQueries = 8;

// A job, and the one over its exact copies if there are any.
struct JobParts {
  const AttendJob& stored;
  const AttendJob* copies = nullptr;
};

// Compiles the kernels that the job's segments need.
void compile_attention(JobParts jobs);

// Cuts attention into units of query rows and tasks of tokens, and launches them.
class AttentionRunner {
 public:
  // Plans the job, and gets its kernels and its scratch memory.
  void prepare(JobParts jobs);
  // Records the launches. If they can make the stores that the stream is holding, they do.
  void run(JobParts jobs, Stream& stream, const HeldStores* held = nullptr);
  // It is null before the first job.
  const Object& scratch() const { return scratch_; }

 private:
  // Units of one size that are launched together, and share the scratch memory.
  struct Wave {
    int rows, heads;
    AttentionKernels kernels;
    size_t first_unit, first_task;
    int32_t units = 0, tasks = 0;
    double products = 0;
  };

  void add_segment(JobParts jobs, int32_t index, int rows);
  void add_unit(JobParts jobs, int rows, int heads, Unit unit, int64_t parts);
  bool can_make(const HeldStores& held, JobParts jobs) const;

  std::vector<Unit> units_;
  std::vector<Task> tasks_;
  std::vector<Wave> waves_;
  PackedTables tables_;
  Object scratch_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace kvx::metal
