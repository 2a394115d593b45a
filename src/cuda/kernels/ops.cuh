// Operations on a caller's pools. They check each index before they use it.
#pragma once

#include "cuda/kernels/segment_view.cuh"

namespace kvx::cuda {

KVX_INLINE int64_t index_at(const IndexArgument& list, int64_t place, int64_t row = 0) {
  const int64_t at = row * list.row_stride + place * list.stride;
  return list.is_wide ? static_cast<const int64_t*>(list.data)[at]
                      : static_cast<const int32_t*>(list.data)[at];
}

KVX_CALLED void report(Fault* fault, int kind, int64_t place, int64_t value, int64_t least,
                       int64_t most) {
  if (atomicCAS(&fault->claimed, 0, 1) != 0) return;
  fault->place = place;
  fault->value = value;
  fault->least = least;
  fault->most = most;
  __threadfence_system();
  *static_cast<volatile int32_t*>(&fault->kind) = kind;
}

// Whether the value is from `least` to `most`. The first that is not is kept for the host.
KVX_INLINE bool is_within(Fault* fault, FaultKind kind, int64_t place, int64_t value, int64_t least,
                          int64_t most) {
  if (value >= least && value <= most) return true;
  report(fault, kind, place, value, least, most);
  return false;
}

KVX_INLINE int64_t units_of(const RowsArgument& rows) {
  return rows.sizes[0] * rows.sizes[1] * rows.sizes[2];
}

KVX_INLINE uint8_t* row_start(const RowsArgument& rows, int64_t row) {
  if (rows.inner == 1) return rows.data + row * rows.outer_stride;
  return rows.data + (row / rows.inner * rows.outer_stride + row % rows.inner * rows.inner_stride);
}

KVX_INLINE int64_t unit_offset(const RowsArgument& rows, int64_t unit) {
  if (unit < rows.sizes[2]) return unit * rows.strides[2];
  const int64_t rest = unit / rows.sizes[2];
  return rest / rows.sizes[1] * rows.strides[0] + rest % rows.sizes[1] * rows.strides[1] +
         unit % rows.sizes[2] * rows.strides[2];
}

KVX_INLINE void copy_row(const RowsArgument& to, int64_t target, const RowsArgument& from,
                         int64_t source) {
  uint8_t* const written = row_start(to, target);
  const uint8_t* const read = row_start(from, source);
  for (int64_t unit = threadIdx.x; unit < units_of(to); unit += kThreads) {
    copy_unit(written + unit_offset(to, unit), read + unit_offset(from, unit), to.unit);
  }
}

// A block takes one row, of the keys or of the values.
KVX_KERNEL(store_rows, StoreRowsArguments, 4) {
  const int64_t slot = index_at(job.slots, blockIdx.x);
  if (!is_within(job.fault, kBadSlot, blockIdx.x, slot, -1, job.limit - 1) || slot == -1) return;
  copy_row(job.to[blockIdx.y], slot, job.from[blockIdx.y], blockIdx.x);
}

// A block takes one row of one pool. A first launch saves all rows, and a second restores them.
KVX_KERNEL(copy_rows, CopySlotsArguments, 4) {
  const int64_t to = index_at(job.to, blockIdx.x);
  const int64_t from = index_at(job.from, blockIdx.x);
  if (!is_within(job.fault, kBadTarget, blockIdx.x, to, 0, job.limit - 1) ||
      !is_within(job.fault, kBadSource, blockIdx.x, from, 0, job.limit - 1)) {
    return;
  }
  const RowsArgument& pool = job.pools[2 * blockIdx.y];
  const RowsArgument& saved = job.pools[2 * blockIdx.y + 1];
  if (job.restores) {
    copy_row(pool, to, saved, blockIdx.x);
  } else {
    copy_row(saved, blockIdx.x, pool, from);
  }
}

// One request of accept_drafts. See kvx/ops.h.
struct Draft {
  // Reads the request's numbers, but not its tokens' indices. Returns whether they are sound.
  KVX_INLINE bool read(const DraftArguments& job, int64_t request) {
    const auto check = [&](FaultKind kind, int64_t place, int64_t value, int64_t least,
                           int64_t most) {
      return is_within(job.fault, kind, place, value, least, most);
    };
    row = job.remap.data ? index_at(job.remap, request) : request;
    if (!check(kBadRemap, request, row, 0, job.sequences - 1)) return false;
    const int64_t length = index_at(job.lengths, row);
    const int64_t room = (job.table.data ? job.table.size : 1) * job.block_size;
    if (!check(kBadDraftLength, row, length, job.rewind, room)) return false;
    drafted = job.rewind;
    if (job.rewinds.data) {
      const int64_t place = job.batch_slots.data ? index_at(job.batch_slots, request) : request;
      if (!check(kBadBatchSlot, request, place, 0, job.rewinds.size - 1)) return false;
      const int64_t rewind = index_at(job.rewinds, place);
      if (!check(kBadRewind, place, rewind, 0, length - job.rewind)) return false;
      drafted += rewind;
    }
    base = length - drafted;
    first = index_at(job.offsets, request);
    const int64_t end = index_at(job.offsets, request + 1);
    if (!check(kBadOffset, request, first, 0, job.indices.size) ||
        !check(kBadOffset, request + 1, end, first, job.indices.size)) {
      return false;
    }
    count = end - first;
    return check(kBadAcceptedCount, request, count, 0, lesser<int64_t>(drafted, kMostAccepted));
  }

  // The pool's row for the draft token `index`, or -1.
  KVX_INLINE int64_t slot(const DraftArguments& job, int64_t index) const {
    const int64_t token = base + index;
    if (!job.table.data) return row * job.block_size + token;
    const int64_t block = index_at(job.table, token / job.block_size, row);
    if (!is_within(job.fault, kBadDraftBlock, row, block, 0, job.blocks - 1)) return -1;
    return block * job.block_size + token % job.block_size;
  }

  int64_t row, base, drafted, first, count;
};

// A block takes one request in one pool. A request with any bad index moves nothing.
KVX_KERNEL(accept_drafts, DraftArguments, 4) {
  Draft draft;
  if (!draft.read(job, blockIdx.x) || draft.count == 0) return;
  const int count = static_cast<int>(draft.count);
  bool sound = true;
  for (int j = threadIdx.x; j < count; j += kThreads) {
    const int64_t index = index_at(job.indices, draft.first + j);
    sound = sound &&
            is_within(job.fault, kBadDraftIndex, draft.first + j, index, 0, draft.drafted - 1) &&
            draft.slot(job, j) >= 0 && draft.slot(job, index) >= 0;
  }
  if (!__syncthreads_and(sound)) return;

  // It moves some columns of all the tokens at a time, so that all reads come before any write.
  const RowsArgument& pool = job.pools[blockIdx.y];
  const int most_columns = kDraftBytes / pool.unit / count;
  for (int64_t first = 0; first < units_of(pool); first += most_columns) {
    const int columns = static_cast<int>(lesser<int64_t>(most_columns, units_of(pool) - first));
    const auto place = [&](int64_t index, int i) {
      return row_start(pool, draft.slot(job, index)) + unit_offset(pool, first + i % columns);
    };
    for (int i = threadIdx.x; i < count * columns; i += kThreads) {
      const int64_t index = index_at(job.indices, draft.first + i / columns);
      copy_unit(shared_memory() + i * pool.unit, place(index, i), pool.unit);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count * columns; i += kThreads) {
      copy_unit(place(i / columns, i), shared_memory() + i * pool.unit, pool.unit);
    }
  }
}

// A block turns one sequence's length and table into what attention trusts. The segment comes with
// the greatest length allowed.
KVX_KERNEL(describe_sequences, DescribeArguments, 4) {
  PackedSegment segment = job.segments[blockIdx.x];
  const int64_t length = index_at(job.lengths, blockIdx.x);
  const int least = job.attention.rule.causal && length != 0 ? segment.count : 0;
  bool sound = is_within(job.fault, kBadLength, blockIdx.x, length, least, segment.end);
  segment.end = sound ? static_cast<int>(length) : 0;
  if (segment.end > 0 && segment.count > 0) {
    const Reach reach = SegmentView(job.attention, segment, 0).reach(0, segment.count - 1);
    const int64_t size = job.attention.tables.block_size;
    for (int64_t entry = threadIdx.x; entry * size < segment.end; entry += kThreads) {
      const bool is_skipped =
          entry * size >= reach.leading && (entry + 1) * size <= reach.leading + reach.skipped;
      const int64_t block = is_skipped ? 0 : index_at(job.table, entry, blockIdx.x);
      sound &= is_within(job.fault, kBadBlock, blockIdx.x, block, 0, job.pool_blocks - 1);
      job.blocks[segment.first_block + entry] = static_cast<int32_t>(block);
    }
  }
  sound = __syncthreads_and(sound);
  if (threadIdx.x != 0) return;
  job.segments[blockIdx.x].end = sound ? segment.end : 0;
  job.segments[blockIdx.x].is_broken = !sound;
}

// A warp takes one row.
KVX_KERNEL(turn_queries, TurnArguments, 4) {
  const int64_t row = warp_of_grid();
  if (row >= job.rows) return;
  const int64_t place = row / job.heads;
  const auto start_in = [&](const TensorArgument& rows) {
    return row_at(rows, place / job.tokens, place % job.tokens, row % job.heads);
  };
  const uint8_t* const query = start_in(job.q);
  const float* const turns = job.turns + place * job.pairs.count * 2;
  for (int i = lane_index(); i < job.dim; i += kWarp) {
    float value = load_number(query + i * job.q.dim_stride, job.q.type);
    if (i < 2 * job.pairs.count) {
      const PairedChannel channel = paired(job.pairs, i);
      const float partner = load_number(query + channel.partner * job.q.dim_stride, job.q.type);
      value =
          value * turns[2 * channel.pair] + channel.sign * partner * turns[2 * channel.pair + 1];
    }
    store(start_in(job.out) + i * job.out.dim_stride, value);
  }
}

// In place, on contiguous rows.
KVX_KERNEL(rotate_rows, RotateArguments, 4) {
  if (warp_of_grid() >= job.rows) return;
  const int item = element_bytes(job.type);
  uint8_t* const at = job.data + warp_of_grid() * job.dim * item;
  float* const row = warp_rows(job.dim);
  read_row(at, item, job.type, job.dim, row);
  rotate_row(row, job.dim);
  write_row(at, item, job.type, job.dim, row);
}

}  // namespace kvx::cuda
