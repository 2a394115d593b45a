// Compiles every kernel for the instruction set KVX_ISA, whose vector functions come first.
#pragma once

#include "cpu/kernels/anchors.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/prefill.h"

namespace kvx::KVX_ISA {

inline int64_t scratch_floats(const AttendJob& job, const cpu::Task& task) {
  Arena counter(nullptr);
  if (DecodeKernel::suits(job, *task.segment)) {
    DecodeKernel(job, task, tile_codec(job.keys), counter);
  } else {
    PrefillKernel(job, task, counter);
  }
  return counter.used();
}

template <bool kOctetDots>
void attend(const AttendJob& job, const cpu::Task& task, float* scratch, float* partials) {
  Arena arena(scratch);
  const bool masked =
      DecodeKernel::suits(job, *task.segment)
          ? DecodeKernel(job, task, tile_codec<kOctetDots>(job.keys), arena).run(partials)
          : PrefillKernel(job, task, arena).run(partials);
  if (masked) repair_rows(TaskView(job, task), partials);
}

inline int64_t weigh_tokens(const AttendJob& job, const cpu::Task& task, const TensorRows& lse,
                            float* scratch, float* totals) {
  Arena arena(scratch);
  PrefillKernel kernel(job, task, arena);
  if (scratch) kernel.weigh_tokens(lse, totals);
  return arena.used();
}

// With kOctetDots, integer keys meet their queries in octet_dot_add.
template <bool kOctetDots = false>
consteval cpu::Kernels make_kernels(std::string_view name) {
  return {name,
          transfer_rows<true>,
          transfer_rows<false>,
          rotate_rows,
          scratch_floats,
          attend<kOctetDots>,
          finish,
          merge,
          summarize,
          score_blocks,
          shortlist,
          weigh_tokens};
}

}  // namespace kvx::KVX_ISA
