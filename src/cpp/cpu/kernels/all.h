// Compiles every kernel for the instruction set KVX_ISA, whose vector functions come first.
#pragma once

#include "cpu/kernels/anchors.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/prefill.h"

namespace kvx::KVX_ISA {

// A kernel takes its scratch memory when it is constructed, so constructing one measures it.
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

// With kOctetDots, the decode kernel multiplies integer keys with octet_dot_add.
template <bool kOctetDots = false>
consteval cpu::Kernels make_kernels(std::string_view name) {
  return {.name = name,
          .store = transfer_rows<true>,
          .gather = transfer_rows<false>,
          .rotate = rotate_rows,
          .scratch_floats = scratch_floats,
          .attend = attend<kOctetDots>,
          .finish = finish,
          .merge = merge,
          .summarize = summarize,
          .score_blocks = score_blocks,
          .shortlist = shortlist,
          .weigh_tokens = weigh_tokens};
}

}  // namespace kvx::KVX_ISA
