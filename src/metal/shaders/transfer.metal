// store and gather, for a pool of KVX_FORMAT and KVX_DIM. A SIMD group takes one head of one token.
#include "metal/shaders/rows.metal"

// Stores a chunk of 32 values as one ggml block.
KVX_INLINE void encode_block(float x, int lane, device uchar* block) {
  const float greatest = greatest_of_lanes(as_bits(x));
  float factor = greatest / 127.0f;
  if (KVX_FORMAT == kQ4) {
    // The first value of that magnitude gives the sign.
    const int first = simd_min(fabs(x) == greatest ? lane : 31);
    const float extreme = simd_shuffle(x, ushort(first));
    factor = (greatest == greatest ? extreme : greatest) / -8.0f;
  }
  if (lane == 0) store_number(block, kF16, factor);
  const float scaled = x * ggml_reciprocal(factor);
  if (KVX_FORMAT == kQ8) {
    block[2 + lane] = uchar(q8_0_code(scaled));
  } else {
    const int code = q4_0_code(scaled);
    const int high = simd_shuffle_xor(code, ushort(16));
    if (lane < 16) block[2 + lane] = uchar(code | high << 4);
  }
}

// Stores the first `Count` values of some chunks as one group of int4.
template <int Count>
KVX_INLINE void encode_int4(thread const float* chunks, int lane, device uchar* group) {
  float least = INFINITY, greatest = -INFINITY;
  bool any_nan = false;
  KVX_UNROLL
  for (int chunk = 0; chunk < chunks_of(Count); ++chunk) {
    if (32 * chunk + lane >= Count) continue;
    least = fmin(least, chunks[chunk]);
    greatest = fmax(greatest, chunks[chunk]);
    any_nan |= isnan(chunks[chunk]);
  }
  least = simd_min(least) + 0.0f;
  if (simd_any(any_nan)) least = NAN;
  const float exact_step = int4_step(least, simd_max(greatest) + 0.0f);
  const half header[2] = {half(exact_step == exact_step ? exact_step : NAN),
                          half(float16_value(least))};
  if (lane < 2) reinterpret_cast<device half*>(group)[lane] = header[lane];
  KVX_UNROLL
  for (int chunk = 0; chunk < chunks_of(Count); ++chunk) {
    const int i = 32 * chunk + lane;
    const int code = i < Count ? int4_code(chunks[chunk], float(header[0]), float(header[1])) : 0;
    const int high = simd_shuffle_xor(code, ushort(1));
    if (lane % 2 == 0 && i < (Count + 3) / 4 * 4) group[4 + i / 2] = uchar(code | high << 4);
  }
}

kernel void store_rows(constant TransferArguments& job [[buffer(0)]],
                       device const TokenPlace* places [[buffer(1)]],
                       device uchar* codes [[buffer(2)]], device float* scales [[buffer(3)]],
                       device const uchar* tensor_bytes [[buffer(4)]],
                       uint3 position [[threadgroup_position_in_grid]],
                       uint simd_lane [[thread_index_in_simdgroup]]) {
  device const TokenPlace& place = places[position.x];
  const int head = int(position.y), lane = int(simd_lane);
  float row[chunks_of(KVX_DIM)];
  read_row<KVX_DIM>(tensor_bytes + row_offset(job.rows, place.batch, place.token, head), job.rows,
                    lane, row);
  if (job.pool.rotated != 0) rotate_row<KVX_DIM>(row, lane);

  float scale = 1.0f;
  if (has_scales(KVX_FORMAT) && job.pool.scale_slot_stride != 0) {
    uint greatest = 0u;
    KVX_UNROLL
    for (int chunk = 0; chunk < chunks_of(KVX_DIM); ++chunk) {
      greatest = max(greatest, as_bits(row[chunk]) & 0x7fffffffu);
    }
    scale = token_scale(greatest_of_lanes(greatest), 127.0f);
    if (lane == 0) scales[scale_index(job.pool, place.slot, head)] = scale;
  } else {
    scale = row_scale<KVX_FORMAT>(scales, job.pool, place.slot, head);
  }

  device uchar* at =
      codes + (place.slot * job.pool.slot_stride + head * row_bytes(KVX_FORMAT, KVX_DIM));
  KVX_UNROLL
  for (int chunk = 0; chunk < chunks_of(KVX_DIM); ++chunk) {
    const int i = 32 * chunk + lane;
    if (KVX_FORMAT == kI4) {
      if (KVX_DIM % 32 == 0) encode_int4<32>(row + chunk, lane, at + chunk * row_bytes(kI4, 32));
      if (KVX_DIM % 32 != 0 && chunk == 0) encode_int4<KVX_DIM>(row, lane, at);
    } else if (KVX_FORMAT == kQ8 || KVX_FORMAT == kQ4) {
      encode_block(row[chunk], lane, at + chunk * row_bytes(KVX_FORMAT, 32));
    } else if (i < KVX_DIM && has_scales(KVX_FORMAT)) {
      const float x = row[chunk] / scale;
      at[i] = uchar(KVX_FORMAT == kI8 ? int8_code(x) : fp8_code(x));
    } else if (i < KVX_DIM) {
      store_number(at + row_bytes(KVX_FORMAT, i), KVX_FORMAT, row[chunk]);
    }
  }
}

kernel void gather_rows(constant TransferArguments& job [[buffer(0)]],
                        device const TokenPlace* places [[buffer(1)]],
                        device const uchar* codes [[buffer(2)]],
                        device const float* scales [[buffer(3)]],
                        device uchar* tensor_bytes [[buffer(4)]],
                        uint3 position [[threadgroup_position_in_grid]],
                        uint simd_lane [[thread_index_in_simdgroup]]) {
  device const TokenPlace& place = places[position.x];
  const int head = int(position.y), lane = int(simd_lane);
  float row[chunks_of(KVX_DIM)];
  decode_row<KVX_FORMAT, KVX_DIM>(codes, scales, job.pool, place.slot, head, lane, row);
  if (job.pool.rotated != 0) rotate_row<KVX_DIM>(row, lane);
  write_row<KVX_DIM>(tensor_bytes + row_offset(job.rows, place.batch, place.token, head), job.rows,
                     lane, row);
}

// Copies codes and scales as they are.
template <bool Stores>
KVX_INLINE void copy_codes(constant TransferArguments& job, device const TokenPlace& place,
                           device uchar* codes, device uint* scales, device uchar* tensor_bytes,
                           device uchar* scale_bytes, int head, int lane) {
  constexpr int kBytes = row_bytes(KVX_FORMAT, KVX_DIM);
  constexpr int kItem = KVX_FORMAT <= kBF16 ? row_bytes(KVX_FORMAT, 1) : 1;
  device uchar* stored = codes + (place.slot * job.pool.slot_stride + head * kBytes);
  device uchar* row = tensor_bytes + row_offset(job.rows, place.batch, place.token, head);
  for (int i = lane; i < kBytes; i += 32) {
    device uchar* outside = row + (i / kItem * job.rows.dim_stride + i % kItem);
    if (Stores) stored[i] = *outside;
    if (!Stores) *outside = stored[i];
  }
  if (lane != 0 || job.pool.scale_slot_stride == 0) return;
  device uint* scale = reinterpret_cast<device uint*>(
      scale_bytes + row_offset(job.scales, place.batch, place.token, head));
  if (Stores) scales[scale_index(job.pool, place.slot, head)] = *scale;
  if (!Stores) *scale = scales[scale_index(job.pool, place.slot, head)];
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
