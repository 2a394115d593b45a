#include "cpu/transfer.h"

#include <algorithm>
#include <cstring>

#include "base/threads.h"
#include "formats/table.h"

namespace kvx::cpu {
namespace {

// Copies the codes and scales of a segment as they are, to or from a caller's tensors.
void copy_codes(Direction direction, const StoredRows& stored, const TensorRows& codes,
                const TensorRows& scales, const Segment& segment) {
  const auto copy = [direction](void* in_plane, void* in_tensor, int64_t bytes) {
    if (direction == Direction::kStore) {
      std::memmove(in_plane, in_tensor, bytes);
    } else {
      std::memmove(in_tensor, in_plane, bytes);
    }
  };
  const int64_t row_bytes = info(stored.format).row_bytes(stored.dim);
  const int64_t element_bytes = codes.dtype.bytes();
  // A contiguous row is copied at once, and any other an element at a time.
  const int64_t run_bytes = codes.dim_stride == element_bytes ? row_bytes : element_bytes;
  for (int64_t i = 0; i < segment.count; ++i) {
    const int64_t token = segment.end - segment.count + i;
    const int64_t block = segment.blocks[token / stored.block_size];
    const int64_t offset = token % stored.block_size;
    for (int head = 0; head < stored.heads; ++head) {
      std::byte* const plane_row = stored.slot_codes(block, offset) + head * stored.head_stride;
      std::byte* const tensor_row = codes.at(segment.batch, segment.first + i, head);
      for (int64_t at = 0; at < row_bytes; at += run_bytes) {
        copy(plane_row + at, tensor_row + at / element_bytes * codes.dim_stride, run_bytes);
      }
      if (!stored.has_token_scales()) continue;
      copy(stored.slot_scales(block, offset) + head,
           scales.at(segment.batch, segment.first + i, head), sizeof(float));
    }
  }
}

// Returns the segment for the tokens [begin, end) of the `count` that this one has in the call.
Segment part_of_segment(const Segment& segment, int64_t begin, int64_t end) {
  return {.blocks = segment.blocks,
          .end = segment.end - segment.count + end,
          .count = end - begin,
          .batch = segment.batch,
          .first = segment.first + begin,
          .frame = segment.frame};
}

// Moves a cut through a segment's tokens back to the start of a cohort, which one task must store.
int64_t cut_between_cohorts(const TransferJob& job, const Segment& segment, int64_t cut) {
  const int cohort = std::max(job.keys.cohorts.tokens, job.values.cohorts.tokens);
  if (cut >= segment.count) return segment.count;
  if (cohort > 0 && cut > 0) cut -= (segment.end - segment.count + cut) % cohort;
  return std::max<int64_t>(cut, 0);
}

void run_transfer(Direction direction, TransferKernel kernel, const TransferJob& job) {
  constexpr int64_t kValuesPerThread = 1 << 15;
  const int64_t tokens = job.tokens();
  const int64_t values = tokens * job.keys.heads * (job.keys.dim + job.values.dim);
  const int threads = threads_for(values / kValuesPerThread);
  int64_t tasks = threads > 1 ? std::min<int64_t>(tokens, 4 * threads) : 1;
  // A transfer can be stopped only between tasks.
  constexpr int64_t kValuesPerStoppableTask = 1 << 21;
  Interruption* const interruption = kernel_interruption();
  if (interruption) tasks = std::max(tasks, values / kValuesPerStoppableTask);

  const auto transfer = [&](const Segment& part) {
    if (job.raw) {
      copy_codes(direction, job.keys, job.k, job.k_scales, part);
      copy_codes(direction, job.values, job.v, job.v_scales, part);
    } else {
      if (job.k.data) kernel(job.keys, job.k, part);
      if (job.v.data) kernel(job.values, job.v, part);
    }
  };
  parallel_for(tasks, threads, [&](int64_t task, int) {
    if (is_requested(interruption)) return;
    // Each task takes an equal share of the tokens, which are counted through all the segments.
    const int64_t share_begin = tokens * task / tasks;
    const int64_t share_end = tokens * (task + 1) / tasks;
    int64_t tokens_before = 0;
    for (const Segment& segment : job.segments) {
      const int64_t begin = cut_between_cohorts(job, segment, share_begin - tokens_before);
      const int64_t end = cut_between_cohorts(job, segment, share_end - tokens_before);
      if (begin < end) transfer(part_of_segment(segment, begin, end));
      tokens_before += segment.count;
    }
  });
}

}  // namespace

void run_store(const Kernels& kernels, const TransferJob& job) {
  run_transfer(Direction::kStore, kernels.store, job);
}

void run_gather(const Kernels& kernels, const TransferJob& job) {
  run_transfer(Direction::kGather, kernels.gather, job);
}

void run_centred_moves(const Kernels& kernels, const CentredMoveJob& job) noexcept {
  // Moving a row among its neighbours takes as long as copying several times its bytes.
  constexpr int64_t kCostOfAByte = 8;
  int64_t slots = 0;
  for (const SlotMove& move : job.moves) slots += move.count;
  const int threads = threads_for(kCostOfAByte * slots * job.rows.slot_stride / kBytesPerThread);
  parallel_for(job.rows.heads, threads,
               [&](int64_t head, int) { kernels.move_centred(job, static_cast<int>(head)); });
}

}  // namespace kvx::cpu
