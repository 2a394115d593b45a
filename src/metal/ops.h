// kvx::ops on an Apple GPU. The host reads all indices.
#pragma once

#include "backend/operations.h"

namespace kvx::metal {

// Each call waits for its work, unless the thread has asked not to: see backend/no_wait.h.
class MetalOperations final : public Operations {
 public:
  void store_rows(StoreRowsJob job) override;
  void encode(const TransferJob& job) override;
  void copy_rows(CopyRowsJob job) override;
  void accept_drafts(DraftJob job) override;
  void attend(const AttendJob& job, const DeviceTables* tables) override;
  void merge(const MergeJob& job) override;
  void rotate(const Tensor& row_major) override;
};

// Copies one tensor of the GPU's to another with its shape and type, as those calls would.
void copy_on_gpu(const Tensor& to, const Tensor& from);

}  // namespace kvx::metal
