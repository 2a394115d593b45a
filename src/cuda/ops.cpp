#include "cuda/ops.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <vector>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "cuda/attention.h"

namespace kvx::cuda {
namespace {

IndexArgument index_argument(Work& work, const Tensor* given) {
  if (!given) return {};
  const Tensor list = work.here(*given);
  const int last = list.ndim - 1;
  static constexpr int64_t kNothing = 0;  // an empty list is not an absent one, and is never read
  return {list.size() ? static_cast<const void*>(list.bytes()) : &kNothing, list.shape[last],
          last ? list.strides[0] : 0, list.strides[last], list.dtype == kInt64};
}

// Two tensors with rows of one shape, whose first `axes` axes number them. The rows' own axes are
// merged where both allow it, and then cut into the widest units that are aligned in both.
std::array<RowsArgument, 2> rows_arguments(const std::array<Tensor, 2>& tensors,
                                           std::array<int, 2> axes) {
  struct Axis {
    int64_t size;
    std::array<int64_t, 2> strides;
  };
  const int64_t item = tensors[0].dtype.bytes();
  std::vector<Axis> merged{{item, {1, 1}}};  // innermost first, and in bytes
  for (int back = 1; back <= tensors[0].ndim - axes[0]; ++back) {
    Axis axis{tensors[0].shape[tensors[0].ndim - back], {}};
    for (int i = 0; i < 2; ++i) axis.strides[i] = tensors[i].strides[tensors[i].ndim - back] * item;
    const Axis& inner = merged.back();
    const auto continues = [&](int i) { return axis.strides[i] == inner.size * inner.strides[i]; };
    if (axis.size == 1 || (continues(0) && continues(1))) {
      merged.back().size *= axis.size;
    } else {
      merged.push_back(axis);
    }
  }
  std::array<RowsArgument, 2> both{};
  int64_t offsets = 16 | merged[0].size;
  for (int i = 0; i < 2; ++i) {
    const Tensor& own = tensors[i];
    const bool has_inner = axes[i] == 2 && own.shape[1] > 1;
    both[i] = {reinterpret_cast<uint8_t*>(own.bytes()), has_inner ? own.shape[1] : 1,
               own.strides[0] * item, has_inner ? own.strides[1] * item : 0};
    offsets |= address_of(both[i].data) | both[i].outer_stride | both[i].inner_stride;
    for (const Axis& axis : std::span(merged).subspan(1)) offsets |= axis.strides[i];
  }
  const int64_t unit = offsets & -offsets;
  merged[0] = {merged[0].size / unit, {unit, unit}};
  if (merged[0].size == 1) merged.erase(merged.begin());
  if (merged.size() > 3) {
    fail("the rows of a pool of shape ", shape_text(tensors[0]), " are scattered along ",
         merged.size(), " axes, but kvx takes 3 on a GPU. Make the pool contiguous.");
  }
  merged.resize(3, {1, {}});
  for (int i = 0; i < 2; ++i) {
    both[i].unit = static_cast<int32_t>(unit);
    for (int axis = 0; axis < 3; ++axis) {
      both[i].sizes[2 - axis] = merged[axis].size;
      both[i].strides[2 - axis] = merged[axis].strides[i];
    }
  }
  return both;
}

// Two blocks that move the same bytes would race.
std::vector<Tensor> distinct(Work& work, std::span<const Tensor> pools) {
  std::vector<Tensor> kept;
  for (const Tensor& pool : pools) {
    const auto is_same = [&](const Tensor& other) {
      return other.bytes() == pool.bytes() && other.dtype == pool.dtype &&
             other.ndim == pool.ndim && other.shape == pool.shape && other.strides == pool.strides;
    };
    if (pool.size() > 0 && std::ranges::none_of(kept, is_same)) kept.push_back(work.here(pool));
  }
  return kept;
}

void launch_store_rows(Work& work, const StoreRowsJob& job, const Tensor& slots) {
  StoreRowsArguments arguments{
      .slots = index_argument(work, &slots), .limit = job.pool_slots, .fault = work.gpu.fault};
  Tensor sources[2];
  for (int i = 0; i < 2; ++i) {
    const Tensor& rows = job.rows[i];
    const Tensor& pool = job.pools[i];
    const bool overlaps = may_overlap(rows, job.pools[0]) || may_overlap(rows, job.pools[1]);
    sources[i] = overlaps ? work.copy_here(rows) : work.here(rows);
    const auto both = rows_arguments({work.here(pool), sources[i]}, {pool.ndim - 2, 1});
    arguments.to[i] = both[0];
    arguments.from[i] = both[1];
  }
  work.launch(work.gpu.kernels.store_rows, arguments, {slots.size(), 2, 1});
}

// One launch saves the source rows and a second restores them, so all reads precede any write.
void launch_copy_rows(Work& work, const CopyRowsJob& job, const Tensor& dst, const Tensor& src) {
  std::vector<Tensor> saved;
  std::vector<RowsArgument> rows;
  for (const Tensor& pool : distinct(work, job.pools)) {
    Tensor like = pool;
    like.shape[0] = dst.size();
    saved.push_back(work.allocate(like));
    const auto both = rows_arguments({pool, saved.back()}, {1, 1});
    rows.insert(rows.end(), both.begin(), both.end());
  }
  CopySlotsArguments arguments{work.upload<RowsArgument>(rows),
                               index_argument(work, &dst),
                               index_argument(work, &src),
                               job.pool_slots,
                               false,
                               work.gpu.fault};
  for (const bool restores : {false, true}) {
    arguments.restores = restores;
    work.launch(work.gpu.kernels.copy_rows, arguments, {dst.size(), std::ssize(saved), 1});
  }
}

}  // namespace

void raise_fault(Gpu& gpu) {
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
  std::atomic_ref(gpu.fault->claimed).store(0);
  fail<std::out_of_range>(kPlaces[kind][0], fault.place, kPlaces[kind][1], " was ", fault.value,
                          " but must be from ", fault.least, " to ", fault.most,
                          ". That earlier call ran on ", device_text(gpu.device()),
                          kind >= kBadLength ? ", and gave NaN for that sequence."
                                             : ", and skipped what had a bad index.");
}

Work CudaOperations::begin(Work::Capture capture) {
  if (!is_forked_child()) raise_fault(gpu_);
  return Work(gpu_, capture);
}

void CudaOperations::store_rows(StoreRowsJob job) {
  Work work = begin(Work::kAllowCapture);
  if (!job.moves) return launch_store_rows(work, job, job.slots);
  // Two rows for one slot would race, and the checked moves keep only the last.
  std::vector<int64_t> slots(job.slots.size(), -1);
  for (const RowMove move : *job.moves) slots[move.from] = move.to;
  launch_store_rows(work, job, {slots.data(), kInt64, {std::ssize(slots)}});
}

void CudaOperations::copy_rows(CopyRowsJob job) {
  Work work = begin();
  if (!job.moves) return launch_copy_rows(work, job, job.dst, job.src);
  std::vector<RowMove>& moves = *job.moves;
  keep_last_moves(moves);
  Tensor dst(moves.data(), kInt64, {std::ssize(moves)});
  dst.strides[0] = sizeof(RowMove) / sizeof(int64_t);
  Tensor src = dst;
  src.byte_offset = offsetof(RowMove, from);
  launch_copy_rows(work, job, dst, src);
}

void CudaOperations::accept_drafts(DraftJob job) {
  Work work = begin();
  std::vector<RowsArgument> rows;
  for (const Tensor& pool : distinct(work, job.pools)) {
    rows.push_back(rows_arguments({pool, pool}, {2, 2})[0]);
  }
  const DraftArguments arguments{work.upload<RowsArgument>(rows),
                                 index_argument(work, &job.offsets),
                                 index_argument(work, &job.indices),
                                 index_argument(work, &job.lengths),
                                 index_argument(work, job.options.rewinds),
                                 index_argument(work, job.options.slot_remap),
                                 index_argument(work, job.options.batch_slots),
                                 index_argument(work, job.options.block_table),
                                 job.options.rewind,
                                 job.sequences,
                                 job.pools[0].shape[0],
                                 job.pools[0].shape[1],
                                 work.gpu.fault};
  work.launch(work.gpu.kernels.accept_drafts, arguments,
              {job.offsets.size() - 1, std::ssize(rows), 1}, kDraftBytes);
}

void CudaOperations::attend(const AttendJob& job, const DeviceTables* tables) {
  Work work = begin();
  if (const std::string reason = why_no_attention(work.gpu, job.keys, job.values);
      !reason.empty()) {
    fail("paged_attention: ", reason);
  }
  for (const StoredRows* pool : {&job.keys, &job.values}) {
    work.use(pool->codes, info(pool->format).code_type.bytes());
    work.use(pool->scales, sizeof(float));
  }
  AttendArguments arguments = attend_arguments(work, job);
  PackedTables packed;
  packed.pack(job.segments, job.keys.block_size);
  std::byte* const copy = work.scratch<std::byte>(packed.device_bytes());
  work.write(copy, packed.bytes().data(), std::ssize(packed.bytes()));
  arguments.tables = packed.at(copy);
  if (tables) {
    const DescribeArguments description{arguments,
                                        const_cast<SegmentArgument*>(arguments.tables.segments),
                                        const_cast<int32_t*>(arguments.tables.blocks),
                                        index_argument(work, &tables->block_table),
                                        index_argument(work, &tables->lengths),
                                        tables->pool_blocks,
                                        work.gpu.fault};
    work.launch(work.gpu.kernels.describe_sequences, description, {std::ssize(job.segments), 1, 1});
  }
  Schedule schedule;
  schedule.make(work.gpu, job);
  schedule.run(work, arguments, work.upload(schedule.bytes()),
               work.scratch<float>(schedule.partial_bytes() / sizeof(float)));
  work.deliver();
}

void CudaOperations::merge(const MergeJob& job) {
  Work work = begin();
  std::vector<TensorArgument> parts;
  for (size_t i = 0; i < job.outs.size(); ++i) {
    parts.push_back(work.input(job.outs[i]));
    parts.push_back(work.input(job.lses[i]));
  }
  const auto [batch, tokens, heads, _] = job.out.sizes;
  const MergeArguments arguments{work.upload<TensorArgument>(parts),
                                 work.output(job.out),
                                 work.output(job.lse),
                                 batch * tokens * heads,
                                 tokens,
                                 heads,
                                 static_cast<int32_t>(job.outs.size()),
                                 job.dim};
  work.launch_rows(work.gpu.kernels.merge_results, arguments, arguments.rows, job.dim);
}

void CudaOperations::rotate(const Tensor& row_major) {
  Work work = begin();
  const auto dim = static_cast<int>(row_major.shape[row_major.ndim - 1]);
  const RotateArguments arguments{reinterpret_cast<uint8_t*>(row_major.bytes()),
                                  row_major.size() / dim, element_of(row_major.dtype), dim};
  work.launch_rows(gpu_.kernels.rotate_rows, arguments, arguments.rows, dim);
}

}  // namespace kvx::cuda
