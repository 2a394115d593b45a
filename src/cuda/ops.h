#pragma once

#include "backend/operations.h"
#include "cuda/work.h"

namespace kvx::cuda {

// Throws std::out_of_range, once, if a kernel has met a bad index.
void raise_fault(Gpu& gpu);

class CudaOperations final : public Operations {
 public:
  explicit CudaOperations(Gpu& gpu) : gpu_(gpu) {}

  void store_rows(StoreRowsJob job) override;
  void copy_rows(CopyRowsJob job) override;
  void accept_drafts(DraftJob job) override;
  void attend(const AttendJob& job, const DeviceTables* tables) override;
  void merge(const MergeJob& job) override;
  void rotate(const Tensor& row_major) override;

 private:
  // First reports the bad index of an earlier operation, for callers that wait by other means.
  Work begin(Work::Capture capture = Work::kRefuseCapture);

  Gpu& gpu_;
};

}  // namespace kvx::cuda
