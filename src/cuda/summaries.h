// Launching the kernels that make anchors and choose blocks by them.
#pragma once

#include "backend/manager.h"
#include "cuda/work.h"

namespace kvx::cuda {

void launch_summarize(Work& work, const SummarizeJob& job);
// Returns once the job's picks are on the host.
void run_select(Work& work, const SelectJob& job);

}  // namespace kvx::cuda
