#pragma once

#include "backend/operations.h"

namespace kvx::cpu {

// kvx::ops on the host. Every index is on the host too, so every job has its checked moves.
class CpuOperations final : public Operations {
 public:
  void store_rows(StoreRowsJob job) override;
  void encode(const TransferJob& job) override;
  void copy_rows(CopyRowsJob job) override;
  void accept_drafts(DraftJob job) override;
  void attend(const AttendJob& job, const DeviceTables* tables) override;
  void merge(const MergeJob& job) override;
  void rotate(const Tensor& row_major) override;
};

}  // namespace kvx::cpu
