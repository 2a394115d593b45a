// The jobs that treat each row of a call's queries, or of its results, by itself.
#pragma once

#include "backend/jobs.h"
#include "cpu/kernels.h"

namespace kvx::cpu {

void run_merge(const Kernels& kernels, const MergeJob& job);
void run_turn(const TurnJob& job);

}  // namespace kvx::cpu
