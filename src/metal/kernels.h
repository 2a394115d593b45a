// The embedded shaders. Each is compiled for the formats and sizes that it serves, at first use.
#pragma once

#include <cstdint>

#include "backend/attention_rule.h"
#include "backend/jobs.h"
#include "backend/strided_rows.h"

namespace kvx::metal {

// The headers that it includes come first, above, so that they stay out of this namespace.
#include "metal/shaders/arguments.h"

// These return a pipeline that lives as long as the process, or throw DeviceError.
void* move_kernel();
void* copy_planes_kernel();
void* centred_move_kernel(const StoredRows& stored);
void* transfer_kernel(const StoredRows& stored, Direction direction, bool raw);
void* copy_rows_kernel();
void* merge_kernel();
void* turn_kernel();

struct AttentionKernels {
  void* attend;
  void* finish;
};

// For units of `rows` rows: kPrefillRows, or the few that the decode kernel takes. `over_copies` is
// null for a job without exact copies.
AttentionKernels attention_kernels(const AttendJob& job, const AttendJob* over_copies, int rows);

}  // namespace kvx::metal
