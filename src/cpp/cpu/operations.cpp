#include "cpu/operations.h"

#include "base/host_tensor.h"
#include "cpu/attention.h"
#include "cpu/query_rows.h"
#include "cpu/row_copy.h"
#include "cpu/transfer.h"

namespace kvx::cpu {
namespace {

std::vector<RowTensor> numbered_rows(std::span<const Tensor> pools, int row_axes) {
  std::vector<RowTensor> rows;
  rows.reserve(pools.size());
  for (const Tensor& pool : pools) rows.push_back({&pool, row_axes});
  return rows;
}

}  // namespace

void CpuOperations::store_rows(StoreRowsJob job) {
  std::optional<Tensor> copies[2];
  RowPair pairs[2];
  for (int i = 0; i < 2; ++i) {
    const Tensor* source = &job.rows[i];
    if (may_overlap(*source, job.pools[0]) || may_overlap(*source, job.pools[1])) {
      source = &copies[i].emplace(clone_host(*source));
    }
    pairs[i] = {.to = {&job.pools[i], job.pools[i].ndim - 2}, .from = {source}};
  }
  cpu::copy_rows(pairs, job.moves.value());
}

void CpuOperations::encode(const TransferJob& job) { run_store(chosen_kernels(), job); }

void CpuOperations::copy_rows(CopyRowsJob job) {
  move_rows(numbered_rows(job.pools, 1), std::move(job.moves.value()));
}

void CpuOperations::accept_drafts(DraftJob job) {
  move_rows(numbered_rows(job.pools, 2), std::move(job.moves.value()));
}

void CpuOperations::attend(const AttendJob& job, const DeviceTables*) {
  thread_local AttentionRunner runner;
  const Kernels& kernels = chosen_kernels();
  runner.prepare(kernels, job);
  runner.run(kernels, job);
}

void CpuOperations::merge(const MergeJob& job) { run_merge(chosen_kernels(), job); }

void CpuOperations::rotate(const Tensor& row_major) {
  const auto dim = static_cast<int>(row_major.shape[row_major.ndim - 1]);
  chosen_kernels().rotate(row_major.bytes(), row_major.dtype, row_major.size() / dim, dim);
}

}  // namespace kvx::cpu
