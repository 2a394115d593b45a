// kvx::ops on a GPU.
#pragma once

#include "backend/operations.h"
#include "cuda/work.h"

namespace kvx::cuda {

// Throws std::out_of_range if a kernel has met a bad index since the last call.
void raise_fault(Gpu& gpu);

class CudaOperations final : public Operations {
 public:
  explicit CudaOperations(Gpu& gpu) : gpu_(gpu) {}

  void store_rows(StoreRowsJob job) override;
  void encode(const TransferJob& job) override;
  void copy_rows(CopyRowsJob job) override;
  void accept_drafts(DraftJob job) override;
  void attend(const AttendJob& job, const DeviceTables* tables) override;
  void merge(const MergeJob& job) override;
  void rotate(const Tensor& row_major) override;

 private:
  // Starts an operation. It first reports any bad index of an earlier one, since a caller that
  // waits for the GPU by its own means would not learn of it otherwise.
  Work begin(Work::Capture capture = Work::kRefuseCapture);

  Gpu& gpu_;
};

}  // namespace kvx::cuda
