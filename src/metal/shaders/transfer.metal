// The kernels that store and gather rows of KVX_DIM values, with the codec KVX_FORMAT. A SIMD group
// takes one head of one token.
#include "metal/shaders/rows.metal"

// One head of the caller's tensor, from one token.
struct Source {
  KVX_INLINE void read(int offset, thread float* row) const {
    read_row<KVX_DIM>(token + offset * rows->token_stride, *rows, lane, row);
  }

  device const uchar* token;
  constant TensorArgument* rows;
  int lane;
};

// Where a row is stored.
struct Target {
  device uchar* codes;
  device float* scales;
  device const uchar* frame;
  int slot;
  int head;
  bool is_in_whole_cohort;
};

template <typename Codec>
KVX_INLINE void store_row(Codec, constant StoredArgument& stored, Source source, Target target) {
  float row[chunks_of(KVX_DIM)];
  source.read(0, row);
  if (stored.rotated != 0) rotate_row<KVX_DIM>(row, source.lane);
  device uchar* codes =
      target.codes + (target.slot * stored.slot_stride + target.head * row_bytes<Codec>(KVX_DIM));
  device float* scale = target.scales + scale_index(stored, target.slot, target.head);
  encode_chunks<Codec, Warp>(row, KVX_DIM, source.lane, codes, scale,
                             stored.scale_slot_stride != 0);
}

KVX_INLINE void store_row(Kv4, constant StoredArgument& stored, Source source, Target target) {
  float row[chunks_of(KVX_DIM)];
  float centre[chunks_of(KVX_DIM)];
  centred_lane<KVX_DIM>(stored, target.frame, target.head, source.lane)
      .store(target.codes, target.slot, target.is_in_whole_cohort, source, row, centre);
}

kernel void store_rows(constant TransferArguments& job [[buffer(0)]],
                       device const TokenPlace* places [[buffer(1)]],
                       device uchar* codes [[buffer(2)]], device float* scales [[buffer(3)]],
                       device const uchar* tensor_bytes [[buffer(4)]],
                       device const uchar* frames [[buffer(6)]],
                       uint3 position [[threadgroup_position_in_grid]],
                       uint simd_lane [[thread_index_in_simdgroup]]) {
  device const TokenPlace& place = places[position.x];
  const int head = int(position.y);
  const Source source = {tensor_bytes + row_at(job.rows, place.batch, place.token, head), &job.rows,
                         int(simd_lane)};
  const Target target = {codes,      scales, frames + place.frame_at,
                         place.slot, head,   place.is_in_whole_cohort != 0};
  store_row(KVX_FORMAT(), job.stored, source, target);
}

kernel void gather_rows(
    constant TransferArguments& job [[buffer(0)]], device const TokenPlace* places [[buffer(1)]],
    device const uchar* codes [[buffer(2)]], device const float* scales [[buffer(3)]],
    device uchar* tensor_bytes [[buffer(4)]], device const uchar* frames [[buffer(6)]],
    uint3 position [[threadgroup_position_in_grid]], uint simd_lane [[thread_index_in_simdgroup]]) {
  device const TokenPlace& place = places[position.x];
  const int head = int(position.y);
  const int lane = int(simd_lane);
  float row[chunks_of(KVX_DIM)];
  const Plane plane = {codes, frames + place.frame_at};
  decode_row<KVX_FORMAT, KVX_DIM>(plane, scales, job.stored, place.slot, head, lane, row);
  if (job.stored.rotated != 0) rotate_row<KVX_DIM>(row, lane);
  divide_by_balance<KVX_FORMAT, KVX_DIM>(job.stored, plane.frame, head, lane, row);
  write_row<KVX_DIM>(tensor_bytes + row_at(job.rows, place.batch, place.token, head), job.rows,
                     lane, row);
}

// Copies codes and scales as they are.
template <bool Stores>
KVX_INLINE void copy_codes(constant TransferArguments& job, device const TokenPlace& place,
                           device uchar* codes, device uint* scales, device uchar* tensor_bytes,
                           device uchar* scale_bytes, int head, int lane) {
  constexpr int kBytes = row_bytes<KVX_FORMAT>(KVX_DIM);
  constexpr int kItem = element_bytes(KVX_FORMAT::kCodeType);
  device uchar* stored = codes + (place.slot * job.stored.slot_stride + head * kBytes);
  device uchar* row = tensor_bytes + row_at(job.rows, place.batch, place.token, head);
  for (int i = lane; i < kBytes; i += 32) {
    device uchar* in_tensor = row + (i / kItem * job.rows.dim_stride + i % kItem);
    if (Stores) {
      stored[i] = *in_tensor;
    } else {
      *in_tensor = stored[i];
    }
  }
  if (lane != 0 || job.stored.scale_slot_stride == 0) return;
  device uint* scale = reinterpret_cast<device uint*>(
      scale_bytes + row_at(job.scales, place.batch, place.token, head));
  const int64_t index = scale_index(job.stored, place.slot, head);
  if (Stores) {
    scales[index] = *scale;
  } else {
    *scale = scales[index];
  }
}

kernel void store_codes(constant TransferArguments& job [[buffer(0)]],
                        device const TokenPlace* places [[buffer(1)]],
                        device uchar* codes [[buffer(2)]], device uint* scales [[buffer(3)]],
                        device uchar* tensor_bytes [[buffer(4)]],
                        device uchar* scale_bytes [[buffer(5)]],
                        uint3 position [[threadgroup_position_in_grid]],
                        uint simd_lane [[thread_index_in_simdgroup]]) {
  copy_codes<true>(job, places[position.x], codes, scales, tensor_bytes, scale_bytes,
                   int(position.y), int(simd_lane));
}

kernel void gather_codes(constant TransferArguments& job [[buffer(0)]],
                         device const TokenPlace* places [[buffer(1)]],
                         device uchar* codes [[buffer(2)]], device uint* scales [[buffer(3)]],
                         device uchar* tensor_bytes [[buffer(4)]],
                         device uchar* scale_bytes [[buffer(5)]],
                         uint3 position [[threadgroup_position_in_grid]],
                         uint simd_lane [[thread_index_in_simdgroup]]) {
  copy_codes<false>(job, places[position.x], codes, scales, tensor_bytes, scale_bytes,
                    int(position.y), int(simd_lane));
}
