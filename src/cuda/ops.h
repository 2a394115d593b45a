// kvx::ops on a GPU. See StreamedDevice.
#pragma once

#include "backend/device.h"
#include "cuda/work.h"

namespace kvx::cuda {

// Throws std::out_of_range, once, if a kernel has met a bad index.
void raise_fault(Gpu& gpu);

void store_rows(Work& work, std::span<const Tensor, 2> rows, std::span<const Tensor, 2> pools,
                const Tensor& targets, int64_t slots);
void copy_rows(Work& work, std::span<const Tensor> pools, const Tensor& dst, const Tensor& src,
               int64_t slots);
void accept_drafts(Work& work, const DraftJob& job);
void attend_pools(Work& work, AttendJob job, const DeviceTables* tables);
void merge_results(Work& work, const MergeJob& job);

}  // namespace kvx::cuda
