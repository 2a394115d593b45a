// The kernels that store, gather, move and copy.
#pragma once

#include "cuda/kernels/centred.cuh"

namespace kvx::cuda {

// Finds the segment of a token, which is counted over all segments.
KVX_INLINE const PackedSegment& segment_with(const Tables& tables, int64_t token) {
  int low = 0;
  for (int high = tables.count; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (tables.segments[middle].tokens_before <= token) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return tables.segments[low];
}

// A warp takes one head of one token, of the keys or of the values, of one source.
template <bool Stores>
KVX_INLINE void transfer(const TransferArguments& job) {
  const Tables& tables = job.tables[blockIdx.y / 2];
  const int side = static_cast<int>(blockIdx.y % 2);
  const int64_t token = warp_of_grid() / job.heads;
  const int head = static_cast<int>(warp_of_grid() % job.heads);
  const PackedSegment& segment = segment_with(tables, token);
  const int64_t in_segment = token - segment.tokens_before;
  if (in_segment >= segment.count) return;
  const StoredArgument& stored = job.stored[blockIdx.y];
  const TensorArgument& rows = job.rows[side];
  if (rows.type == kAbsent) return;
  const int in_table = static_cast<int>(segment.end - segment.count + in_segment);
  const Slot slot = slot_of(tables, segment.first_block, in_table);
  const uint8_t* const frame = frame_of(tables, segment);
  uint8_t* const tensor_row = row_at(rows, segment.batch, segment.first + in_segment, head);

  if (Stores && is_centred(stored)) {
    const bool is_whole =
        stored.cohorts.has_whole(segment.end - segment.count, segment.end, in_table);
    return store_centred(stored, frame, slot, head, is_whole, {rows, tensor_row, stored.dim},
                         warp_rows(stored.dim, 2));
  }
  const int code_type = code_type_of(stored.format);
  // Rows that need no conversion are copied as bytes.
  if (job.raw || (rows.type == code_type && !stored.rotated && !is_centred(stored))) {
    const auto copy = [](uint8_t* in_plane, uint8_t* in_tensor, int unit) {
      if constexpr (Stores) {
        copy_unit(in_plane, in_tensor, unit);
      } else {
        copy_unit(in_tensor, in_plane, unit);
      }
    };
    uint8_t* const codes = codes_at(stored, slot, head);
    int unit = element_bytes(code_type);
    int64_t stride = rows.dim_stride;
    const auto addresses =
        reinterpret_cast<uintptr_t>(codes) | reinterpret_cast<uintptr_t>(tensor_row);
    if (stride == unit && (addresses | stored.row_bytes) % 16 == 0) {
      unit = 16;
      stride = 16;
    }
    for (int i = lane_index(); i * unit < stored.row_bytes; i += kWarp) {
      copy(codes + i * unit, tensor_row + i * stride, unit);
    }
    if (lane_index() != 0 || !has_token_scales(stored)) return;
    copy(reinterpret_cast<uint8_t*>(scale_at(stored, slot, head)),
         row_at(job.scales[side], segment.batch, segment.first + in_segment, head), 4);
    return;
  }
  float* const row = warp_rows(stored.dim);
  if constexpr (Stores) {
    read_row(tensor_row, rows.dim_stride, rows.type, stored.dim, row);
    if (stored.rotated) rotate_row(row, stored.dim);
    encode_row(stored, slot, head, row);
  } else {
    read_stored_row(stored, frame, slot, head, row);
    write_row(tensor_row, rows.dim_stride, rows.type, stored.dim, row);
  }
}

KVX_KERNEL(store_tokens, TransferArguments, 4) {
  let_next_kernel_start();
  transfer<true>(job);
}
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
    // A row of anchors belongs to a whole block, and moves only when the block does.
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
  if (plane.row_bytes % 16 == 0) {
    move_column<uint4>(job, plane, column);
  } else {
    move_column<uint8_t>(job, plane, column);
  }
}

// A thread copies one element.
KVX_KERNEL(copy_tensor, CopyArguments, 4) {
  int64_t rest = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (rest >= job.count) return;
  int64_t to = 0;
  int64_t from = 0;
  for (int axis = job.axes - 1; axis >= 0; --axis) {
    const int64_t index = rest % job.sizes[axis];
    rest /= job.sizes[axis];
    to += index * job.to_strides[axis];
    from += index * job.from_strides[axis];
  }
  copy_unit(job.to + to, job.from + from, job.unit);
}

// Reads a buffer and does nothing else, to measure the memory's bandwidth.
KVX_KERNEL(read_all, ReadArguments, 8) {
  uint32_t mixed = 0;
  KVX_UNROLL_4
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < job.count;
       i += gridDim.x * kThreads) {
    const uint4 words = static_cast<const uint4*>(job.data)[i];
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  // The compiler would drop loads whose values have no effect.
  if (mixed == 0x6b7678) *job.sink = mixed;
}

}  // namespace kvx::cuda
