#pragma once

#include "core/jobs.h"
#include "cpu/kernels.h"

namespace kvx::cpu {

// Spreads a store or a gather over the threads.
void run_transfer(TransferKernel kernel, const TransferJob& job);

}  // namespace kvx::cpu
