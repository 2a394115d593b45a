#include "cuda/ops.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "backend/devices.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "cuda/attention.h"
#include "cuda/pool_rows.h"
#include "cuda/query_rows.h"
#include "cuda/transfer.h"

namespace kvx::cuda {
namespace {

IndexArgument index_argument(Work& work, const Tensor* given) {
  if (!given) return {};
  const Tensor indices = work.to_gpu(*given);
  // Kernels take a null address for an absent list, so an empty one gets this, which is never read.
  static constexpr int64_t kPlaceholder = 0;
  const int last_axis = indices.ndim - 1;
  return {.data = indices.size() ? static_cast<const void*>(indices.bytes()) : &kPlaceholder,
          .size = indices.shape[last_axis],
          .row_stride = last_axis > 0 ? indices.strides[0] : 0,
          .stride = indices.strides[last_axis],
          .is_wide = indices.dtype == kInt64};
}

// Leaves out the pools that are empty or repeated. Two thread blocks would race on a repeated one.
std::vector<Tensor> distinct_pools(Work& work, std::span<const Tensor> pools) {
  std::vector<Tensor> kept;
  for (const Tensor& pool : pools) {
    const auto is_same = [&](const Tensor& other) {
      return other.bytes() == pool.bytes() && other.dtype == pool.dtype &&
             other.ndim == pool.ndim && other.shape == pool.shape && other.strides == pool.strides;
    };
    if (pool.size() > 0 && std::ranges::none_of(kept, is_same)) kept.push_back(work.to_gpu(pool));
  }
  return kept;
}

void launch_store_rows(Work& work, const StoreRowsJob& job, const Tensor& slots) {
  StoreRowsArguments arguments{
      .slots = index_argument(work, &slots), .limit = job.pool_slots, .fault = work.gpu.fault};
  Tensor sources[2];
  for (int i = 0; i < 2; ++i) {
    const Tensor& rows = job.rows[i];
    const bool overlaps = may_overlap(rows, job.pools[0]) || may_overlap(rows, job.pools[1]);
    sources[i] = overlaps ? work.copy_here(rows) : work.to_gpu(rows);
    const Tensor pool = work.to_gpu(job.pools[i]);
    const auto [to, from] = describe_row_pair({pool, pool.ndim - 2}, {sources[i], 1});
    arguments.to[i] = to;
    arguments.from[i] = from;
  }
  work.launch(work.gpu.kernels.store_rows, arguments, {slots.size(), 2, 1});
}

// One launch saves the source rows and a second restores them, so all reads precede any write.
void launch_copy_rows(Work& work, const CopyRowsJob& job, const Tensor& dst, const Tensor& src) {
  std::vector<Tensor> saved;
  std::vector<RowsArgument> rows;
  for (const Tensor& pool : distinct_pools(work, job.pools)) {
    Tensor like = pool;
    like.shape[0] = dst.size();
    saved.push_back(work.allocate(like));
    const auto [pool_rows, saved_rows] = describe_row_pair({pool, 1}, {saved.back(), 1});
    rows.push_back(pool_rows);
    rows.push_back(saved_rows);
  }
  CopySlotsArguments arguments{.pools = work.upload<RowsArgument>(rows),
                               .to = index_argument(work, &dst),
                               .from = index_argument(work, &src),
                               .limit = job.pool_slots,
                               .fault = work.gpu.fault};
  for (const bool restores : {false, true}) {
    arguments.restores = restores;
    work.launch(work.gpu.kernels.copy_rows, arguments, {dst.size(), std::ssize(saved), 1});
  }
}

// Has a kernel check a caller's block table and lengths, and write them into `attention.tables`.
void launch_describe_sequences(Work& work, const AttendArguments& attention,
                               const DeviceTables& given, int64_t sequences) {
  const DescribeArguments arguments{
      .attention = attention,
      .segments = const_cast<PackedSegment*>(attention.tables.segments),
      .blocks = const_cast<int32_t*>(attention.tables.blocks),
      .table = index_argument(work, &given.block_table),
      .lengths = index_argument(work, &given.lengths),
      .pool_blocks = given.pool_blocks,
      .fault = work.gpu.fault};
  work.launch(work.gpu.kernels.describe_sequences, arguments, {sequences, 1, 1});
}

}  // namespace

void raise_fault(Gpu& gpu) {
  // For each FaultKind, these are the words before and after the place of the bad index.
  constexpr const char* kPlaces[][2] = {{},
                                        {"store: slots[", "]"},
                                        {"copy_slots: dst[", "]"},
                                        {"copy_slots: src[", "]"},
                                        {"accept_drafts: slot_remap[", "]"},
                                        {"accept_drafts: batch_slots[", "]"},
                                        {"accept_drafts: lengths[", "]"},
                                        {"accept_drafts: rewinds[", "]"},
                                        {"accept_drafts: offsets[", "]"},
                                        {"accept_drafts: the count that request ", " accepts"},
                                        {"accept_drafts: indices[", "]"},
                                        {"accept_drafts: an entry of block_table[", "]"},
                                        {"paged_attention: lengths[", "]"},
                                        {"paged_attention: an entry of block_table[", "]"}};
  static_assert(std::size(kPlaces) == kBadBlock + 1);
  const int kind = std::atomic_ref(gpu.fault->kind).exchange(kNoFault);
  if (kind == kNoFault) return;
  const Fault fault = *gpu.fault;
  // From here on, a kernel may record the next bad index.
  std::atomic_ref(gpu.fault->claimed).store(0);
  const auto [before_place, after_place] = kPlaces[kind];
  const bool was_attention = kind >= kBadLength;
  const char* const outcome =
      was_attention ? "gave NaN for that sequence" : "skipped what had a bad index";
  fail<std::out_of_range>(before_place, fault.place, after_place, " was ", fault.value,
                          " but must be from ", fault.least, " to ", fault.most,
                          ". That earlier call ran on ", device_text(gpu.device()), ", and ",
                          outcome, ".");
}

Work CudaOperations::begin(Work::Capture capture) {
  if (!is_forked_child()) raise_fault(gpu_);
  return Work(gpu_, capture);
}

void CudaOperations::store_rows(StoreRowsJob job) {
  Work work = begin(Work::kAllowCapture);
  if (!job.moves) {
    launch_store_rows(work, job, job.slots);
    return;
  }
  // Two rows for one slot would race, and the checked moves keep only the last.
  std::vector<int64_t> slots(job.slots.size(), -1);
  for (const RowMove move : *job.moves) slots[move.from] = move.to;
  launch_store_rows(work, job, Tensor(slots.data(), kInt64, {std::ssize(slots)}));
}

void CudaOperations::encode(const TransferJob& job) {
  Work work = begin();
  work.note_callers_memory(job.keys.codes, 1);
  work.note_callers_memory(job.keys.scales, sizeof(float));
  PackedTables packed;
  packed.pack(job.segments, job.keys.block_size);
  const Tables tables = packed.at(work.upload(packed.bytes()));
  launch_transfer(work, job, Direction::kStore, tables, job.tokens());
}

void CudaOperations::copy_rows(CopyRowsJob job) {
  Work work = begin();
  if (!job.moves) {
    launch_copy_rows(work, job, job.dst, job.src);
    return;
  }
  std::vector<RowMove>& moves = *job.moves;
  keep_last_moves(moves);
  // The two fields of the moves become two strided tensors.
  Tensor dst(moves.data(), kInt64, {std::ssize(moves)});
  dst.strides[0] = sizeof(RowMove) / sizeof(int64_t);
  Tensor src = dst;
  src.byte_offset = offsetof(RowMove, from);
  launch_copy_rows(work, job, dst, src);
}

void CudaOperations::accept_drafts(DraftJob job) {
  Work work = begin();
  std::vector<RowsArgument> rows;
  for (const Tensor& pool : distinct_pools(work, job.pools)) {
    rows.push_back(describe_row_pair({pool, 2}, {pool, 2})[0]);
  }
  const DraftArguments arguments{.pools = work.upload<RowsArgument>(rows),
                                 .offsets = index_argument(work, &job.offsets),
                                 .indices = index_argument(work, &job.indices),
                                 .lengths = index_argument(work, &job.lengths),
                                 .rewinds = index_argument(work, job.options.rewinds),
                                 .remap = index_argument(work, job.options.slot_remap),
                                 .batch_slots = index_argument(work, job.options.batch_slots),
                                 .table = index_argument(work, job.options.block_table),
                                 .rewind = job.options.rewind,
                                 .sequences = job.sequences,
                                 .blocks = job.pools[0].shape[0],
                                 .block_size = job.pools[0].shape[1],
                                 .fault = work.gpu.fault};
  const int64_t requests = job.offsets.size() - 1;
  work.launch(work.gpu.kernels.accept_drafts, arguments, {requests, std::ssize(rows), 1},
              kDraftBytes);
}

void CudaOperations::attend(const AttendJob& job, const DeviceTables* tables) {
  Work work = begin();
  const std::string reason = why_no_attention(work.gpu, job.keys, job.values);
  if (!reason.empty()) fail("paged_attention: ", reason);
  for (const StoredRows* pool : {&job.keys, &job.values}) {
    work.note_callers_memory(pool->codes, info(pool->format).code_type.bytes());
    work.note_callers_memory(pool->scales, sizeof(float));
  }

  WaveArguments wave = wave_arguments(work, {job});
  AttendArguments& arguments = wave.sources[kStored];
  PackedTables packed;
  packed.pack(job.segments, job.keys.block_size);
  std::byte* const copy = work.scratch<std::byte>(packed.device_bytes());
  work.write(copy, packed.bytes().data(), std::ssize(packed.bytes()));
  arguments.tables = packed.at(copy);
  if (tables) launch_describe_sequences(work, arguments, *tables, std::ssize(job.segments));

  Schedule schedule;
  schedule.make(work.gpu, {job});
  schedule.run(work, wave, work.upload(schedule.bytes()),
               work.scratch<float>(schedule.partial_bytes() / sizeof(float)), !tables);
  work.deliver();
}

void CudaOperations::merge(const MergeJob& job) {
  Work work = begin();
  launch_merge(work, job);
}

void CudaOperations::rotate(const Tensor& row_major) {
  Work work = begin();
  const auto dim = static_cast<int>(row_major.shape[row_major.ndim - 1]);
  const RotateArguments arguments{.data = reinterpret_cast<uint8_t*>(row_major.bytes()),
                                  .rows = row_major.size() / dim,
                                  .type = element_of(row_major.dtype),
                                  .dim = dim};
  work.launch_rows(gpu_.kernels.rotate_rows, arguments, arguments.rows, dim);
}

}  // namespace kvx::cuda
