#include "cpu/transfer.h"

#include <algorithm>

#include "core/checks.h"
#include "core/host_tensor.h"
#include "core/limits.h"
#include "core/message.h"
#include "cpu/threads.h"
#include "kvx/cache.h"

namespace kvx {
namespace cpu {

void run_transfer(TransferKernel kernel, const TransferJob& job) {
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
        kernel(job.keys, job.k, part);
        kernel(job.values, job.v, part);
      }
      from -= segment.count;
      to -= segment.count;
    }
  });
}

}  // namespace cpu

Tensor rotate(const Tensor& x) {
  core::Checks{"rotate", {kDLCPU, 0}}.floats("x", x);
  const int64_t dim = x.ndim ? x.shape[x.ndim - 1] : 0;
  if (dim < 1 || dim > kMaxDim) {
    fail("rotate: x has shape ", shape_text(x), " but its last axis must have a size from 1 to ",
         kMaxDim, ".");
  }
  Tensor result = clone_host(x);
  cpu::chosen_kernels().rotate(result.bytes(), result.dtype, x.size() / dim, static_cast<int>(dim));
  return result;
}

}  // namespace kvx
