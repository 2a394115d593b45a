// The kernels of one instruction set, as the rest of the CPU back end calls them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "backend/jobs.h"
#include "backend/limits.h"
#include "base/interruption.h"
#include "cpu/estimates.h"

namespace kvx::cpu {

// One thread's piece of an attention job. The *rows* of a KV head are the query vectors that
// read it: with n query heads to a KV head, row r is query r / n in its query head r % n.
struct Task {
  const Segment* segment;
  int first_head, heads;  // KV heads
  int64_t first_row;
  int rows;            // of each of them
  int64_t begin, end;  // tokens
  // Once this is requested, the kernel may end early, and its partial results mean nothing.
  Interruption* interruption = nullptr;
};

// A task leaves one partial result for each head and row: the weighted sum of values, then the
// score that the weights are relative to, then the sum of the weights.
struct PartialLayout {
  explicit constexpr PartialLayout(int dim)
      : reference(static_cast<int>(round_up(dim, 16))),
        total(reference + 1),
        stride(reference + 16) {}
  int reference, total, stride;
};

// Some blocks' scores: each head's anchors times each of its `rows` rows of weights.
struct ScoreTask {
  const Summaries& summaries;
  std::span<const int32_t> blocks;
  int heads, rows;
  const float* weights;  // [heads, rows, anchors, width]
  bool adds_heads;       // into one list, instead of one for each head and row
  float* scores;
  int64_t list_stride;
};

using TransferKernel = void (*)(const StoredRows& stored, const TensorRows& rows,
                                const Segment& segment);

struct Kernels {
  std::string_view name;
  TransferKernel store;
  TransferKernel gather;
  void (*rotate)(std::byte* rows, DType dtype, int64_t count, int dim);
  void (*move_centred)(const CentredMoveJob& job, int head);

  // Returns the floats of scratch that it needs, and with no scratch does nothing else. Both
  // buffers are aligned to 64 bytes.
  int64_t (*attend)(const AttendJob& job, const Task& task, float* scratch, float* partials);
  // Merges the partials of `parts` tasks that differ only in their tokens, and writes the results.
  void (*finish)(const AttendJob& job, const Task& task, const float* partials, int parts);
  void (*merge)(const MergeJob& job, int64_t batch, int64_t token, int64_t head);

  // See kernels/anchors.h.
  void (*summarize)(const SummarizeJob& job, int32_t block, int head);
  void (*score_blocks)(const ScoreTask& task);
  int64_t (*shortlist)(float* scores, int64_t size, int64_t count, int32_t* places);
  // Adds the weights of a task with one head to `totals`, one for each of its tokens. Returns the
  // floats of scratch that it needs, and with no scratch does nothing else.
  int64_t (*weigh_tokens)(const AttendJob& job, const Task& task, const TensorRows& lse,
                          float* scratch, float* totals);

  // See kernels/sketch. The first returns its floats of scratch as `attend` does.
  int64_t (*estimate)(const SketchTask& task, float* scratch, float* log_totals);
  void (*rate_tokens)(const Estimates& estimates, int64_t tile, float* ratings);
  void (*pick)(const SketchTask& task, float bar, float* tails);
};

// The builds that this CPU can run, fastest first.
std::vector<const Kernels*> runnable_kernels();
// The fastest, or the one that the environment variable KVX_ISA names.
const Kernels& chosen_kernels();

}  // namespace kvx::cpu
