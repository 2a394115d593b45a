#include "cpu/attention_pass.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/packing.h"
#include "base/threads.h"
#include "formats/table.h"

namespace kvx::cpu {
namespace {

// A task's queries and sums stay in the L2 cache while the tokens stream past.
constexpr int64_t kTaskRows = 256;
constexpr int64_t kLeastTaskRows = 32;
constexpr int64_t kLeastPartTokens = 256;
constexpr int64_t kFewParts = 8;  // past this many, parts get twice as long first
constexpr int64_t kMostParts = 32;
constexpr int64_t kSegmentPartialFloats = 1 << 18;
// A large batch runs in waves, so that its bookkeeping does not grow with it.
constexpr int64_t kWavePartialFloats = 1 << 19;
constexpr size_t kWavePieces = 4096;
// Multiply-adds that pay for waking one more thread.
constexpr double kWorkPerThread = 1 << 17;

// Reading a value costs about as much as using it for a few rows.
double work_of(const AttendJob& job, const Segment& segment) {
  if (segment.count == 0) return 0;
  const int64_t tokens = std::min(segment.end, most_seen_tokens(job.rule));
  return (job.rows(segment) + 2.0) * job.heads(segment) * (tokens + 1) *
         (job.keys.dim + job.values.dim);
}

// Into how many parts to split `tokens` of a segment. That changes the rounding, so it depends on
// nothing but the segment.
int parts_for(const AttendJob& job, const Segment& segment, int64_t tokens) {
  // Each part rounds the queries again, and integer products leave little else to do.
  const bool is_fast =
      job.precision == Precision::kFast && !plain_format(info(job.keys.format).code_type);
  const int64_t least_tokens = is_fast ? 2 * kLeastPartTokens : kLeastPartTokens;
  int64_t parts = std::max(kFewParts, tokens / (is_fast ? 4 * least_tokens : 2 * least_tokens));
  parts = std::min(parts, tokens / least_tokens);
  // The chosen blocks of single heads come in numbers, which spreads them over the threads already.
  if (segment.query_heads && segment.chosen) parts /= 4;
  const int64_t part_floats =
      job.rows(segment) * job.heads(segment) * PartialLayout(job.values.dim).stride;
  parts = std::min(parts, kSegmentPartialFloats / part_floats);
  return static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(parts, 1, kMostParts)));
}

int64_t task_partial_floats(const AttendJob& job, const Task& task) {
  return int64_t{task.heads} * task.rows * PartialLayout(job.values.dim).stride;
}

}  // namespace

void AttentionPass::prepare(const Kernels& kernels, const AttendJob& job) {
  double work = 0;
  for (const Segment& segment : job.segments) work += work_of(job, segment);
  threads_ = threads_for(std::llround(std::min(work / kWorkPerThread, 1e6)));
  // Dearer jobs get more tasks a thread, so that the threads end together.
  const double tasks = threads_ * std::clamp(work / (threads_ * 16 * kWorkPerThread), 1.0, 8.0);
  tasks_per_work_ = threads_ > 1 ? tasks / work : 0;
  size_t next = plan_wave(kernels, job, 0);
  one_wave_ = next == job.segments.size();
  while (next < job.segments.size()) next = plan_wave(kernels, job, next);
}

void AttentionPass::run(const Kernels& kernels, const AttendJob& job) noexcept {
  if (one_wave_) return launch(kernels, job);
  for (size_t next = 0; next < job.segments.size();) {
    next = plan_wave(kernels, job, next);
    launch(kernels, job);
  }
}

size_t AttentionPass::plan_wave(const Kernels& kernels, const AttendJob& job, size_t next) {
  pieces_.clear();
  unfinished_.clear();
  partial_floats_ = 0;
  worker_floats_ = 0;
  while (next < job.segments.size() && partial_floats_ < kWavePartialFloats &&
         pieces_.size() < kWavePieces) {
    const Segment& segment = job.segments[next++];
    if (segment.count == 0) continue;
    plan(job, segment, std::llround(tasks_per_work_ * work_of(job, segment)));
  }
  for (const Piece& piece : pieces_) {
    if (piece.part > 0) continue;
    worker_floats_ =
        std::max(worker_floats_, task_partial_floats(job, piece.task) +
                                     kernels.attend(job, piece.task, nullptr, nullptr));
  }
  partials_.reserve(partial_floats_);
  scratch_.reserve(std::min<int64_t>(threads_, std::ssize(pieces_)) * worker_floats_);
  return next;
}

void AttentionPass::plan(const AttendJob& job, const Segment& segment, int64_t wanted_tasks) {
  const int heads = job.heads(segment);
  const int64_t rows = job.rows(segment);

  // Parts keep to the grid of cohorts, as the integer kernel's tiles must.
  const HostVisibility visibility(job, segment);
  const int64_t first_seen = visibility.window_start(0, segment.count - 1);
  const int64_t end = visibility.limit(segment.count - 1);
  const int64_t start = first_seen - first_seen % kMostCohortTokens;
  const int64_t tokens = end - start;
  const int parts = parts_for(job, segment, tokens);
  const int64_t part_tokens = round_up(ceil_div(tokens, parts), kMostCohortTokens);

  // A task takes whole slots if it can, as those are contiguous in memory. With few rows, reading
  // parts of slots is up to 45% slower, which only a thread that would stand idle makes up for.
  if (rows < kLeastTaskRows) wanted_tasks = std::min<int64_t>(wanted_tasks, threads_);
  int64_t task_rows = std::min(rows, kTaskRows);
  int64_t task_heads = std::min<int64_t>(heads, kTaskRows / task_rows);
  for (const StoredRows* stored : {&job.keys, &job.values}) {
    if (stored->is_centred()) continue;
    if (stored->head_stride != info(stored->format).row_bytes(stored->dim)) task_heads = 1;
  }
  const auto tasks = [&] {
    return parts * ceil_div(heads, task_heads) * ceil_div(rows, task_rows);
  };
  while (tasks() < wanted_tasks && task_heads > 1) task_heads = ceil_div(task_heads, 2);
  while (tasks() < wanted_tasks && task_rows > kLeastTaskRows) {
    task_rows = round_up(task_rows / 2, kLeastTaskRows);
  }

  for (int head = 0; head < heads; head += task_heads) {
    // Later queries see more tokens, and the dearest tasks should start first.
    for (int64_t row = (rows - 1) / task_rows * task_rows; row >= 0; row -= task_rows) {
      Task task{.segment = &segment,
                .first_head = job.first_head(segment) + head,
                .heads = static_cast<int>(std::min<int64_t>(task_heads, heads - head)),
                .first_row = job.first_row(segment) + row,
                .rows = static_cast<int>(std::min(task_rows, rows - row))};
      for (int part = 0; part < parts; ++part) {
        task.begin = task.end;  // the first part has the sinks too
        task.end = std::min(start + (part + 1) * part_tokens, end);
        pieces_.push_back(
            {task, part, parts, partial_floats_, static_cast<int>(unfinished_.size())});
      }
      if (parts == 1) continue;
      unfinished_.push_back(parts);
      partial_floats_ += parts * task_partial_floats(job, task);
    }
  }
}

void AttentionPass::launch(const Kernels& kernels, const AttendJob& job) {
  const int threads = static_cast<int>(std::min<int64_t>(threads_, std::ssize(pieces_)));
  Interruption* const interruption = kernel_interruption();
  parallel_for(std::ssize(pieces_), threads, [&](int64_t index, int worker) {
    if (is_requested(interruption)) return;
    const Piece& piece = pieces_[index];
    Task task = piece.task;
    task.interruption = interruption;
    const int64_t floats = task_partial_floats(job, piece.task);
    float* const memory = scratch_.data() + worker * worker_floats_;
    float* const partials = piece.parts > 1 ? partials_.data() + piece.partials : memory;
    kernels.attend(job, task, memory + floats, partials + piece.part * floats);
    if (is_requested(interruption)) return;
    // Whoever ends last merges, which saves a second round of waking threads.
    if (piece.parts == 1 ||
        __atomic_sub_fetch(&unfinished_[piece.counter], 1, __ATOMIC_ACQ_REL) == 0) {
      kernels.finish(job, piece.task, partials, piece.parts);
    }
  });
}

}  // namespace kvx::cpu
