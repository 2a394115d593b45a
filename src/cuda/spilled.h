// Jobs for a layer that has spilled: the CPU runs them, on copies of the tensors that are on the
// GPU.
#pragma once

#include "backend/device.h"
#include "cuda/work.h"

namespace kvx::cuda {

void transfer_on_host(Work& work, KVCacheManager& host, TransferJob job, bool stores);
void attend_on_host(Work& work, KVCacheManager& host, AttendJob job);
void select_on_host(Work& work, KVCacheManager& host, SelectJob job);
void weigh_on_host(Work& work, KVCacheManager& host, const ImportanceJob& job);

// Exact copies spill on their own, so they may be elsewhere than their tokens' importance. This
// points the job at a copy of its keys in `memory`, and returns that.
Tensor bring_keys(Work& work, AttendJob& job, DLDevice memory);

}  // namespace kvx::cuda
