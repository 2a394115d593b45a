// Launching the kernels of anchors. See KVCacheManager.
#pragma once

#include "backend/manager.h"
#include "cuda/work.h"

namespace kvx::cuda {

void launch_summarize(Work& work, const SummarizeJob& job);
// It waits for the picks.
void run_select(Work& work, const SelectJob& job);

}  // namespace kvx::cuda
