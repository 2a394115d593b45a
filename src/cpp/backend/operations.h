// The part of a device's contract that serves kvx::ops. Pools are on the device, and all other
// tensors may also be on the host. Shapes and types are checked before a job is made.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/jobs.h"
#include "backend/row_moves.h"
#include "kvx/ops.h"

namespace kvx {

// What a job's indices ask for, if they are all on the host and so have been checked. If any is on
// the device, this is empty, and the device's kernels read and check the indices themselves.
using CheckedMoves = std::optional<std::vector<RowMove>>;

// See ops::store. The checked moves go from rows to slots, and write no slot twice.
struct StoreRowsJob {
  std::span<const Tensor, 2> rows;  // the keys, then the values
  std::span<const Tensor, 2> pools;
  const Tensor& slots;
  int64_t pool_slots;  // of the smaller pool
  CheckedMoves moves = {};
};

// See ops::copy_slots.
struct CopyRowsJob {
  std::span<const Tensor> pools;
  const Tensor& dst;
  const Tensor& src;
  int64_t pool_slots;  // of the smallest pool
  CheckedMoves moves = {};
};

// See ops::accept_drafts.
struct DraftJob {
  std::span<const Tensor> pools;  // [sequences or blocks, tokens, heads, dim]
  const Tensor& offsets;
  const Tensor& indices;
  const Tensor& lengths;
  const ops::DraftOptions& options;
  int64_t sequences;
  CheckedMoves moves = {};
};

// A block table and lengths that only the device can read. The segments of the attention job that
// comes with them have no blocks, and the greatest lengths allowed.
struct DeviceTables {
  const Tensor& block_table;
  const Tensor& lengths;
  int64_t pool_blocks;
};

class Operations {
 public:
  virtual ~Operations() = default;

  virtual void store_rows(StoreRowsJob job) = 0;
  // Encodes the job's `k` into its `keys`, which are on the device. Its `values` are empty.
  virtual void encode(const TransferJob& job) = 0;
  virtual void copy_rows(CopyRowsJob job) = 0;
  virtual void accept_drafts(DraftJob job) = 0;
  // `tables` is null if the job's segments have their blocks.
  virtual void attend(const AttendJob& job, const DeviceTables* tables) = 0;
  virtual void merge(const MergeJob& job) = 0;
  // Rotates the last axis in place.
  virtual void rotate(const Tensor& row_major) = 0;
};

}  // namespace kvx
