// Storing and gathering tokens on the CPU, spread over the threads.
#pragma once

#include "backend/jobs.h"
#include "cpu/kernels.h"

namespace kvx::cpu {

void run_store(const Kernels& kernels, const TransferJob& job);
void run_gather(const Kernels& kernels, const TransferJob& job);
void run_centred_moves(const Kernels& kernels, const CentredMoveJob& job) noexcept;

}  // namespace kvx::cpu
