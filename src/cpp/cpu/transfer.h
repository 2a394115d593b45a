#pragma once

#include "backend/jobs.h"
#include "cpu/kernels.h"

namespace kvx::cpu {

// These spread the job over the threads.
void run_store(const Kernels& kernels, const TransferJob& job);
void run_gather(const Kernels& kernels, const TransferJob& job);

}  // namespace kvx::cpu
