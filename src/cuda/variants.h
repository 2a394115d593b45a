// Which attention kernel serves a job, and what a launch of it needs.
#pragma once

#include <string>

#include "cuda/work.h"

namespace kvx::cuda {

struct Variant {
  enum Family { kGeneralDecode, kGeneralPrefill, kTunedDecode, kFastPrefill, kWeighing };

  // Whether its blocks finish their rows. If not, and it has results, the kernel `finish` follows.
  bool finishes() const { return family == kGeneralDecode || family == kTunedDecode; }

  Family family;
  CUfunction kernel;
  int rows;        // the most that a block takes
  int slices = 1;  // the blocks that share a row's values
  int warps = kWarps;
  int stage_bytes = 0;  // of a general kernel
  int term_rows = 0;    // see WaveArguments
  int64_t shared_bytes = 0;
};

// A job over stored rows, and the one over their exact copies if the same launch serves that.
struct JobPair {
  const AttendJob& stored;
  const AttendJob* copies = nullptr;
};

// Why the GPU's shared memory is too small for such keys and values, or nothing.
std::string why_no_attention(const Gpu& gpu, const StoredRows& keys, const StoredRows& values);

// The fastest kernel for a segment with so many rows. With `takes_any_mask`, it has room for one
// that the job does not have yet.
Variant choose_variant(const Gpu& gpu, JobPair jobs, int64_t rows, bool takes_any_mask);
Variant weighing_variant(const Gpu& gpu, const AttendJob& job);
// Gives a tuned decoding kernel as many warps as it can have, up to `most`.
Variant with_warps(const Gpu& gpu, JobPair jobs, Variant variant, int most);

// Fills in the sources, but for their tables.
WaveArguments wave_arguments(Work& work, JobPair jobs);

}  // namespace kvx::cuda
