// Compiles every kernel for the instruction set KVX_ISA, whose vector functions come first.
#pragma once

#include "cpu/kernels/anchors.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/integer/kernel.h"
#include "cpu/kernels/prefill.h"
#include "cpu/kernels/sketch/estimate.h"
#include "cpu/kernels/sketch/pick.h"

namespace kvx::KVX_ISA {

// The loops in which the CPUs that share an instruction set's file differ.
struct Variant {
  const IntegerLoops& integers;
  const TileCodec& (*tile_codec)(const StoredRows& stored, Precision precision);
};

// With no scratch, it returns how many floats of that the task needs. A kernel takes its scratch
// when it is constructed, so constructing one measures it.
inline int64_t attend_with(const Variant& variant, const AttendJob& job, const cpu::Task& task,
                           float* scratch, float* partials) {
  Arena arena(scratch);
  const auto run = [&](auto&& kernel) {
    if (scratch && kernel.run(partials)) repair_rows(TaskView(job, task), partials);
  };
  if (IntegerKernel::suits(job, variant.integers)) {
    run(IntegerKernel(job, task, variant.integers, arena));
  } else if (DecodeKernel::suits(job, *task.segment)) {
    run(DecodeKernel(job, task, variant.tile_codec(job.keys, job.precision),
                     variant.tile_codec(job.values, job.precision), arena));
  } else {
    run(PrefillKernel(job, task, arena));
  }
  return arena.used();
}

template <const Variant& kVariant>
int64_t attend(const AttendJob& job, const cpu::Task& task, float* scratch, float* partials) {
  return attend_with(kVariant, job, task, scratch, partials);
}

inline int64_t weigh_tokens(const AttendJob& job, const cpu::Task& task, const TensorRows& lse,
                            float* scratch, float* totals) {
  Arena arena(scratch);
  PrefillKernel kernel(job, task, arena);
  if (scratch) kernel.weigh_tokens(lse, totals);
  return arena.used();
}

[[gnu::noinline]] inline int64_t estimate_with(const SketchLoops& loops,
                                               const cpu::SketchTask& task, float* scratch,
                                               float* log_totals) {
  Arena arena(scratch);
  EstimateKernel kernel(task, loops, arena);
  if (scratch) kernel.run(log_totals);
  return arena.used();
}

template <const Variant& kVariant>
int64_t estimate(const cpu::SketchTask& task, float* scratch, float* log_totals) {
  return estimate_with(kVariant.integers.sketches, task, scratch, log_totals);
}

template <const Variant& kVariant>
consteval cpu::Kernels make_kernels(std::string_view name) {
  return {.name = name,
          .store = transfer_rows<true>,
          .gather = transfer_rows<false>,
          .rotate = rotate_rows,
          .move_centred = move_centred,
          .attend = attend<kVariant>,
          .finish = finish,
          .merge = merge,
          .summarize = summarize,
          .score_blocks = score_blocks,
          .shortlist = shortlist,
          .weigh_tokens = weigh_tokens,
          .estimate = estimate<kVariant>,
          .rate_tokens = rate_tokens,
          .pick = pick};
}

}  // namespace kvx::KVX_ISA
