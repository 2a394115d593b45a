#include "cuda/summaries.h"

#include <algorithm>
#include <vector>

namespace kvx::cuda {
namespace {

SummaryArgument summary_argument(const Summaries& summaries) {
  return {.anchors = reinterpret_cast<uint8_t*>(summaries.anchors),
          .importance = summaries.importance,
          .block_bytes = summaries.block_bytes,
          .kind = static_cast<int32_t>(summaries.kind),
          .samples = summaries.samples,
          .count = summaries.count,
          .width = summaries.width,
          .type = element_of(info(summaries.format).code_type)};
}

}  // namespace

void launch_summarize(Work& work, const SummarizeJob& job) {
  const StoredRows& keys = job.keys;
  const SummarizeArguments arguments{.keys = stored_argument(keys),
                                     .summaries = summary_argument(job.summaries),
                                     .blocks = work.upload(job.blocks),
                                     .frame = job.frame.empty() ? nullptr : work.upload(job.frame),
                                     .heads = keys.heads,
                                     .block_size = static_cast<int32_t>(keys.block_size)};
  work.launch(work.gpu.kernels.make_anchors, arguments, {std::ssize(job.blocks), keys.heads, 1},
              3 * padded(keys.dim) * sizeof(float), kWarp);
}

void run_select(Work& work, const SelectJob& job) {
  const int64_t candidates = std::ssize(job.candidates);
  const int64_t weight_rows = std::max(job.lists, job.keys.heads);
  // The kernels take the query of one token.
  TensorRows q = job.q;
  q.byte_offset += job.batch * q.batch_stride + job.token * q.token_stride;
  q.sizes[0] = 1;
  q.sizes[1] = 1;
  const SelectArguments arguments{
      .summaries = summary_argument(job.summaries),
      .q = work.input(q),
      .candidates = work.upload(job.candidates),
      .weights = work.scratch<float>(weight_rows * job.summaries.count * job.summaries.width),
      .ranks = work.scratch<uint32_t>(job.lists * candidates),
      .picks = work.scratch<int32_t>(job.lists * job.count),
      .size = static_cast<int32_t>(candidates),
      .count = static_cast<int32_t>(job.count),
      .lists = job.lists,
      .heads = job.keys.heads,
      .query_heads = job.query_heads,
      .dim = job.keys.dim,
      .scale = job.scale};
  const Kernels& kernels = work.gpu.kernels;
  work.launch(kernels.make_weights, arguments, {weight_rows, 1, 1});
  work.launch_rows(kernels.score_blocks, arguments, candidates, /*dim=*/0, job.lists);
  work.launch(kernels.pick_blocks, arguments, {job.lists, 1, 1}, kThreads * sizeof(int));

  std::vector<int32_t> picks(job.lists * job.count);
  work.read(picks.data(), arguments.picks, picks.size() * sizeof(int32_t));
  for (int list = 0; list < job.lists; ++list) {
    std::copy_n(picks.data() + list * job.count, job.count, job.picks + list * job.list_stride);
  }
}

}  // namespace kvx::cuda
