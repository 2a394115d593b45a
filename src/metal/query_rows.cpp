#include "metal/query_rows.h"

#include "metal/memory.h"

namespace kvx::metal {

void record_merge(Stream& stream, const MergeJob& job) {
  const auto [batch, tokens, heads, dim] = job.out.sizes;
  const int64_t rows = batch * tokens * heads;
  Staging& staging = stream.staging();
  const Binding states{reusable_buffer(rows * (job.dim + 2 * kSimdWidth) * sizeof(float))};
  for (size_t i = 0; i < job.outs.size(); ++i) {
    const bool is_last = i + 1 == job.outs.size();
    const Operand part_out = staging.input(job.outs[i]);
    const Operand part_lse = staging.input(job.lses[i]);
    const Operand out = staging.output(is_last ? job.out : TensorRows{});
    const Operand lse = staging.output(is_last ? job.lse : TensorRows{});
    const MergeArguments arguments{.part_out = part_out.argument,
                                   .part_lse = part_lse.argument,
                                   .out = out.argument,
                                   .lse = lse.argument,
                                   .tokens = tokens,
                                   .heads = heads,
                                   .dim = job.dim,
                                   .is_first = i == 0};
    stream.record({.pipeline = merge_kernel(),
                   .arguments = bytes_of(arguments),
                   .buffers = {states.written(), part_out.binding, part_lse.binding, out.binding,
                               lse.binding},
                   .threadgroups = {rows, 1, 1},
                   .threads = kSimdWidth});
  }
}

void record_turn(Stream& stream, const TurnJob& job) {
  const auto [batch, tokens, heads, dim] = job.q.sizes;
  Staging& staging = stream.staging();
  const Operand q = staging.input(job.q);
  const Operand out = staging.output(job.out);
  const TurnArguments arguments{.q = q.argument,
                                .out = out.argument,
                                .tokens = tokens,
                                .heads = heads,
                                .dim = dim,
                                .pairs = job.pairs};
  stream.record({.pipeline = turn_kernel(),
                 .arguments = bytes_of(arguments),
                 .buffers = {staging.upload(job.turns), q.binding, out.binding},
                 .threadgroups = {batch * tokens * heads, 1, 1},
                 .threads = kSimdWidth});
}

}  // namespace kvx::metal
