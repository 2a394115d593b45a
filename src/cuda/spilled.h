// The jobs of a layer that has spilled from the GPU. The CPU runs them, on host copies of those of
// the caller's tensors that are on the GPU.
#pragma once

#include "backend/device.h"
#include "cuda/work.h"

namespace kvx::cuda {

void transfer_on_host(Work& work, KVCacheManager& host, TransferJob job, Direction direction);
void attend_on_host(Work& work, KVCacheManager& host, AttendJob job);
void select_on_host(Work& work, KVCacheManager& host, SelectJob job);
void add_importance_on_host(Work& work, KVCacheManager& host, const ImportanceJob& job);

// Exact copies spill on their own, so they may be elsewhere than their tokens' importance. If the
// job's keys are not in `memory`, this points the job at a copy there, which the result owns.
Tensor point_keys_to(DLDevice memory, Work& work, AttendJob& job);

}  // namespace kvx::cuda
