// The kernels that store and gather rows of KVX_DIM values, with the codec KVX_FORMAT. A SIMD group
// takes one head of one token.
#include "metal/shaders/store.metal"

kernel void store_rows(constant TransferArguments& job [[buffer(0)]],
                       device const TokenPlace* places [[buffer(1)]],
                       device uchar* codes [[buffer(2)]], device float* scales [[buffer(3)]],
                       device const uchar* tensor_bytes [[buffer(4)]],
                       uint3 position [[threadgroup_position_in_grid]],
                       uint simd_lane [[thread_index_in_simdgroup]]) {
  const Source<KVX_DIM> source = {tensor_bytes, &job.rows, places + position.x, int(position.y),
                                  int(simd_lane)};
  const Target target = {&job.stored, codes, scales};
  store_row<KVX_DIM>(KVX_FORMAT(), source, places, target);
}

kernel void gather_rows(constant TransferArguments& job [[buffer(0)]],
                        device const TokenPlace* places [[buffer(1)]],
                        device const uchar* codes [[buffer(2)]],
                        device const float* scales [[buffer(3)]],
                        device uchar* tensor_bytes [[buffer(4)]],
                        uint3 position [[threadgroup_position_in_grid]],
                        uint simd_lane [[thread_index_in_simdgroup]]) {
  device const TokenPlace& place = places[position.x];
  const int head = int(position.y);
  const int lane = int(simd_lane);
  float row[chunks_of(KVX_DIM)];
  const Plane plane = {codes, frame_of(places, place)};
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
  device uchar* stored = codes + row_offset(job.stored, place.slot, head);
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
