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
void* transfer_kernel(const StoredRows& stored, bool stores, bool raw);

struct AttentionKernels {
  void* load_queries;
  void* attend;
  void* finish;
};

// For units of `rows` rows: kPrefillRows, or the few that the decode kernel takes.
AttentionKernels attention_kernels(const StoredRows& keys, const StoredRows& values, int rows);

}  // namespace kvx::metal
