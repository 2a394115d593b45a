// store, gather and move.
#pragma once

#include "cuda/kernels/rows.cuh"

namespace kvx::cuda {

// The segment that holds this one of all the segments' tokens.
KVX_INLINE const PackedSegment& segment_with(const Tables& tables, int64_t token) {
  int low = 0;
  for (int high = tables.count; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (tables.segments[middle].tokens_before <= token ? low : high) = middle;
  }
  return tables.segments[low];
}

// A warp takes one head of one token, of the keys or of the values.
template <bool Stores>
KVX_INLINE void transfer(const TransferArguments& job) {
  const int64_t token = warp_of_grid() / job.heads;
  const int head = static_cast<int>(warp_of_grid() % job.heads);
  const PackedSegment& segment = segment_with(job.tables, token);
  const int64_t own = token - segment.tokens_before;
  if (own >= segment.count) return;
  const PoolArgument& pool = job.pools[blockIdx.y];
  const TensorArgument& rows = job.rows[blockIdx.y];
  const Slot slot =
      slot_of(job.tables, segment.first_block, static_cast<int>(segment.end - segment.count + own));
  uint8_t* const outside = row_at(rows, segment.batch, segment.first + own, head);

  const int code_type = code_type_of(pool.format);
  if (job.raw || (rows.type == code_type && !pool.rotated)) {
    const auto copy = [](uint8_t* stored, uint8_t* given, int unit) {
      copy_unit(Stores ? stored : given, Stores ? given : stored, unit);
    };
    uint8_t* const codes = codes_at(pool, slot, head);
    int unit = element_bytes(code_type);
    int64_t stride = rows.dim_stride;
    const auto places = reinterpret_cast<uintptr_t>(codes) | reinterpret_cast<uintptr_t>(outside);
    if (stride == unit && (places | pool.row_bytes) % 16 == 0) stride = unit = 16;
    for (int i = lane_index(); i * unit < pool.row_bytes; i += kWarp) {
      copy(codes + i * unit, outside + i * stride, unit);
    }
    if (lane_index() != 0 || !has_token_scales(pool)) return;
    copy(reinterpret_cast<uint8_t*>(scale_at(pool, slot, head)),
         row_at(job.scales[blockIdx.y], segment.batch, segment.first + own, head), 4);
    return;
  }
  float* const row = warp_rows(pool.dim);
  Stores ? read_row(outside, rows.dim_stride, rows.type, pool.dim, row)
         : decode_row(pool, slot, head, row);
  if (pool.rotated) rotate_row(row, pool.dim);
  Stores ? encode_row(pool, slot, head, row)
         : write_row(outside, rows.dim_stride, rows.type, pool.dim, row);
}

KVX_KERNEL(store_tokens, TransferArguments, 4) { transfer<true>(job); }
KVX_KERNEL(gather_tokens, TransferArguments, 4) { transfer<false>(job); }

// A thread has a column of a plane to itself, so it can make the moves in order with no barrier.
template <class Unit>
KVX_INLINE void move_column(const MoveArguments& job, const MovedPlane& plane, int64_t column) {
  constexpr int kAtOnce = 8;
  const int64_t width = plane.row_bytes / static_cast<int>(sizeof(Unit));
  if (column >= width) return;
  Unit* const data = reinterpret_cast<Unit*>(plane.data) + column;
  for (int64_t m = 0; m < job.count; ++m) {
    MoveArgument move = job.moves[m];
    if (const int size = plane.row_slots; size > 1) {
      if (move.to % size != 0 || move.from % size != 0) continue;
      move = {move.to / size, move.from / size, move.count / size};
    }
    for (int64_t done = 0; done < move.count; done += kAtOnce) {
      Unit held[kAtOnce];
      KVX_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (done + i < move.count) held[i] = data[(move.from + done + i) * width];
      }
      KVX_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (done + i < move.count) data[(move.to + done + i) * width] = held[i];
      }
    }
  }
}

KVX_KERNEL(move_slots, MoveArguments, 4) {
  const MovedPlane plane = job.planes[blockIdx.y];
  const int64_t column = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  plane.row_bytes % 16 == 0 ? move_column<uint4>(job, plane, column)
                            : move_column<uint8_t>(job, plane, column);
}

KVX_KERNEL(copy_tensor, CopyArguments, 4) {
  int64_t rest = int64_t{blockIdx.x} * kThreads + threadIdx.x, to = 0, from = 0;
  if (rest >= job.count) return;
  for (int axis = job.axes - 1; axis >= 0; --axis) {
    const int64_t index = rest % job.sizes[axis];
    rest /= job.sizes[axis];
    to += index * job.to_strides[axis];
    from += index * job.from_strides[axis];
  }
  copy_unit(job.to + to, job.from + from, job.unit);
}

KVX_KERNEL(read_all, ReadArguments, 8) {
  uint32_t mixed = 0;
  KVX_UNROLL_4
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < job.count;
       i += gridDim.x * kThreads) {
    const uint4 words = static_cast<const uint4*>(job.data)[i];
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (mixed == 0x6b7678) *job.sink = mixed;  // so that the loads stay
}

}  // namespace kvx::cuda
