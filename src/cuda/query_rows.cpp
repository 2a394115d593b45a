#include "cuda/query_rows.h"

#include <vector>

namespace kvx::cuda {

void launch_merge(Work& work, const MergeJob& job) {
  std::vector<TensorArgument> parts;
  for (size_t i = 0; i < job.outs.size(); ++i) {
    parts.push_back(work.input(job.outs[i]));
    parts.push_back(work.input(job.lses[i]));
  }
  const auto [batch, tokens, heads, dim] = job.out.sizes;
  const MergeArguments arguments{.parts = work.upload<TensorArgument>(parts),
                                 .out = work.output(job.out),
                                 .lse = work.output(job.lse),
                                 .rows = batch * tokens * heads,
                                 .tokens = tokens,
                                 .heads = heads,
                                 .count = static_cast<int32_t>(job.outs.size()),
                                 .dim = job.dim};
  work.launch_rows(work.gpu.kernels.merge_results, arguments, arguments.rows, job.dim);
}

void launch_turn(Work& work, const TurnJob& job) {
  const auto [batch, tokens, heads, dim] = job.q.sizes;
  const TurnArguments arguments{.q = work.input(job.q),
                                .out = work.output(job.out),
                                .turns = work.upload(job.turns),
                                .rows = batch * tokens * heads,
                                .tokens = tokens,
                                .heads = heads,
                                .pairs = job.pairs,
                                .dim = static_cast<int32_t>(dim)};
  work.launch_rows(work.gpu.kernels.turn_queries, arguments, arguments.rows, 0);
}

}  // namespace kvx::cuda
