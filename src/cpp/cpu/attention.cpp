#include "cpu/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/threads.h"

namespace kvx::cpu {
namespace {

// A task's queries and sums stay in the L2 cache while the tokens stream past.
constexpr int64_t kTaskRows = 256;
constexpr int64_t kLeastTaskRows = 32;
constexpr int64_t kLeastPartTokens = 256;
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
  return (static_cast<double>(segment.count) * job.group() + 2) * job.keys.heads *
         (segment.end + 1) * (job.keys.dim + job.values.dim);
}

int64_t task_partial_floats(const AttendJob& job, const Task& task) {
  return int64_t{task.heads} * task.rows * PartialLayout(job.values.dim).stride;
}

}  // namespace

float* AttentionRunner::Workspace::reserve(int64_t floats) {
  if (floats > capacity_) {
    lines_.reset(new Line[ceil_div(floats, 16)]);
    capacity_ = floats;
  }
  return reinterpret_cast<float*>(lines_.get());
}

void AttentionRunner::run(const Kernels& kernels, const AttendJob& job) {
  double work = 0;
  for (const Segment& segment : job.segments) work += work_of(job, segment);
  const int threads = threads_for(std::llround(std::min(work / kWorkPerThread, 1e6)));
  // Dearer jobs get more tasks a thread, so that the threads end together.
  const double tasks = threads * std::clamp(work / (threads * 8 * kWorkPerThread), 1.0, 4.0);

  for (auto segment = job.segments.begin(); segment != job.segments.end();) {
    pieces_.clear();
    unfinished_.clear();
    partial_floats_ = 0;
    for (; segment != job.segments.end() && partial_floats_ < kWavePartialFloats &&
           pieces_.size() < kWavePieces;
         ++segment) {
      if (segment->count == 0) continue;
      plan(job, *segment, threads > 1 ? std::llround(tasks * work_of(job, *segment) / work) : 1);
    }
    launch(kernels, job, threads);
  }
}

void AttentionRunner::plan(const AttendJob& job, const Segment& segment, int64_t wanted_tasks) {
  const int heads = job.keys.heads;
  const int64_t rows = segment.count * job.group();

  // Only the split of the tokens changes rounding, so it depends on nothing but the segment.
  const int64_t part_floats = rows * heads * PartialLayout(job.values.dim).stride;
  const int parts = static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(
      std::min(segment.end / kLeastPartTokens, kSegmentPartialFloats / part_floats), 1,
      kMostParts)));
  const int64_t part_tokens = round_up(ceil_div(segment.end, parts), 16);

  // A task takes whole slots if it can, as those are contiguous in memory.
  int64_t task_rows = std::min(rows, kTaskRows);
  int64_t task_heads = std::min<int64_t>(heads, kTaskRows / task_rows);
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
      Task task{&segment,
                head,
                static_cast<int>(std::min<int64_t>(task_heads, heads - head)),
                row,
                static_cast<int>(std::min(task_rows, rows - row)),
                0,
                0};
      for (int part = 0; part < parts; ++part) {
        task.begin = std::min(part * part_tokens, segment.end);
        task.end = std::min(task.begin + part_tokens, segment.end);
        pieces_.push_back(
            {task, part, parts, partial_floats_, static_cast<int>(unfinished_.size())});
      }
      if (parts == 1) continue;
      unfinished_.push_back(parts);
      partial_floats_ += parts * task_partial_floats(job, task);
    }
  }
}

void AttentionRunner::launch(const Kernels& kernels, const AttendJob& job, int threads) {
  int64_t worker_floats = 0;
  for (const Piece& piece : pieces_) {
    if (piece.part > 0) continue;
    worker_floats = std::max(worker_floats, task_partial_floats(job, piece.task) +
                                                kernels.scratch_floats(job, piece.task));
  }
  threads = static_cast<int>(std::min<int64_t>(threads, std::ssize(pieces_)));
  float* const shared = partials_.reserve(partial_floats_);
  float* const scratch = scratch_.reserve(threads * worker_floats);

  parallel_for(std::ssize(pieces_), threads, [&](int64_t index, int worker) {
    const Piece& piece = pieces_[index];
    const int64_t floats = task_partial_floats(job, piece.task);
    float* const own = scratch + worker * worker_floats;
    float* const partials = piece.parts > 1 ? shared + piece.partials : own;
    kernels.attend(job, piece.task, own + floats, partials + piece.part * floats);
    // Whoever ends last merges, which saves a second round of waking threads.
    if (piece.parts == 1 ||
        __atomic_sub_fetch(&unfinished_[piece.counter], 1, __ATOMIC_ACQ_REL) == 0) {
      kernels.finish(job, piece.task, partials, piece.parts);
    }
  });
}

}  // namespace kvx::cpu
