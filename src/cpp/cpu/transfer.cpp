#include "cpu/transfer.h"

#include <algorithm>
#include <cstring>

#include "base/threads.h"
#include "formats/table.h"

namespace kvx::cpu {
namespace {

void copy_codes(bool store, const StoredRows& pool, const TensorRows& codes,
                const TensorRows& scales, const Segment& segment) {
  const auto copy = [store](void* inside, void* outside, int64_t bytes) {
    std::memmove(store ? inside : outside, store ? outside : inside, bytes);
  };
  const int64_t row_bytes = info(pool.format).row_bytes(pool.dim), item = codes.dtype.bytes();
  const int64_t run = codes.dim_stride == item ? row_bytes : item;
  for (int64_t i = 0; i < segment.count; ++i) {
    const int64_t token = segment.end - segment.count + i, offset = token % pool.block_size;
    const int64_t block = segment.blocks[token / pool.block_size];
    for (int head = 0; head < pool.heads; ++head) {
      std::byte* const stored = pool.slot_codes(block, offset) + head * pool.head_stride;
      std::byte* const row = codes.at(segment.batch, segment.first + i, head);
      for (int64_t at = 0; at < row_bytes; at += run) {
        copy(stored + at, row + at / item * codes.dim_stride, run);
      }
      if (!pool.has_token_scales()) continue;
      copy(pool.slot_scales(block, offset) + head,
           scales.at(segment.batch, segment.first + i, head), sizeof(float));
    }
  }
}

void run_transfer(bool store, TransferKernel kernel, const TransferJob& job) {
  constexpr int64_t kValuesPerThread = 1 << 15;
  int64_t tokens = 0;
  for (const Segment& segment : job.segments) tokens += segment.count;
  const int64_t values = tokens * job.keys.heads * (job.keys.dim + job.values.dim);
  const int threads = threads_for(values / kValuesPerThread);
  const int64_t tasks = threads > 1 ? std::min<int64_t>(tokens, 4 * threads) : 1;

  parallel_for(tasks, threads, [&](int64_t task, int) {
    // This task's share of all the segments' tokens, counted from the current segment's first.
    int64_t from = tokens * task / tasks, to = tokens * (task + 1) / tasks;
    for (const Segment& segment : job.segments) {
      const int64_t begin = std::max<int64_t>(from, 0), end = std::min(to, segment.count);
      if (begin < end) {
        const Segment part{segment.blocks, segment.end - segment.count + end, end - begin,
                           segment.batch, segment.first + begin};
        job.raw ? copy_codes(store, job.keys, job.k, job.k_scales, part)
                : kernel(job.keys, job.k, part);
        job.raw ? copy_codes(store, job.values, job.v, job.v_scales, part)
                : kernel(job.values, job.v, part);
      }
      from -= segment.count;
      to -= segment.count;
    }
  });
}

}  // namespace

void run_store(const Kernels& kernels, const TransferJob& job) {
  run_transfer(true, kernels.store, job);
}

void run_gather(const Kernels& kernels, const TransferJob& job) {
  run_transfer(false, kernels.gather, job);
}

}  // namespace kvx::cpu
