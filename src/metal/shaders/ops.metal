// The kernels that serve tensors of any type and size.
#include "metal/shaders/rows.metal"

KVX_INLINE int64_t row_start(constant WordRows& rows, int64_t row) {
  return rows.start + row / rows.block_size * rows.block_stride +
         row % rows.block_size * rows.row_stride;
}

// A threadgroup takes one move, and its SIMD group every 32nd word of a piece of the row.
kernel void copy_rows(constant CopyArguments& job [[buffer(0)]],
                      device const RowMoveArgument* moves [[buffer(1)]],
                      device uchar* target [[buffer(2)]], device const uchar* source [[buffer(3)]],
                      uint3 position [[threadgroup_position_in_grid]],
                      uint simd_lane [[thread_index_in_simdgroup]]) {
  const int64_t first = int64_t(position.y) * kCopyThreads;
  const int64_t end = min(first + kCopyThreads, job.row_words);
  device uchar* target_row = target + row_start(job.to, moves[position.x].to);
  device const uchar* source_row = source + row_start(job.from, moves[position.x].from);
  for (int64_t word = first + int64_t(simd_lane); word < end; word += 32) {
    device uchar* to = target_row;
    device const uchar* from = source_row;
    int64_t rest = word;
    for (int axis = 0; axis < job.axes; ++axis) {
      // Most rows have one axis, and so need no division.
      const bool is_last = axis == job.axes - 1;
      const int64_t index = is_last ? rest : rest % job.sizes[axis];
      if (!is_last) rest /= job.sizes[axis];
      to += index * job.to.strides[axis];
      from += index * job.from.strides[axis];
    }
    if (job.word_bytes == 4) *reinterpret_cast<device uint*>(to) = load_uint32(from);
    if (job.word_bytes == 2) *reinterpret_cast<device ushort*>(to) = load_uint16(from);
    if (job.word_bytes == 1) *to = *from;
  }
}

// A SIMD group takes one row. Between the launches, `states` has each row's sums, and then each
// lane's own copy of its reference score and its total weight.
kernel void merge_part(constant MergeArguments& job [[buffer(0)]],
                       device float* states [[buffer(1)]],
                       device const uchar* part_out [[buffer(2)]],
                       device const uchar* part_lse [[buffer(3)]], device uchar* out [[buffer(4)]],
                       device uchar* lse [[buffer(5)]],
                       uint3 position [[threadgroup_position_in_grid]],
                       uint simd_lane [[thread_index_in_simdgroup]]) {
  const int64_t row = int64_t(position.x);
  const int64_t batch = row / job.heads / job.tokens;
  const int64_t token = row / job.heads % job.tokens;
  const int64_t head = row % job.heads;
  const int lane = int(simd_lane);
  device float* sums = states + row * (job.dim + 64);
  device float* own = sums + job.dim + 2 * lane;

  const float score =
      load_number(part_lse + row_at(job.part_lse, batch, token, head), job.part_lse.type);
  const float earlier = job.is_first != 0 ? -FLT_MAX : own[0];
  const float reference = fmax(earlier, score);
  const float keep = softmax_exp(earlier - reference);
  const float weight = softmax_exp(score - reference);
  const float total = (job.is_first != 0 ? 0.0f : own[1] * keep) + weight;
  own[0] = reference;
  own[1] = total;

  device const uchar* part = part_out + row_at(job.part_out, batch, token, head);
  for (int i = lane; i < job.dim; i += 32) {
    float sum = job.is_first != 0 ? 0.0f : sums[i] * keep;
    // The output of a part that saw no token may be anything.
    if (score != -INFINITY) {
      sum += weight * load_number(part + i * job.part_out.dim_stride, job.part_out.type);
    }
    sums[i] = sum;
    if (job.out.type == kAbsent) continue;
    store_number(out + (row_at(job.out, batch, token, head) + i * job.out.dim_stride), job.out.type,
                 total == 0.0f ? 0.0f : sum / total);
  }
  if (lane != 0 || job.lse.type == kAbsent) return;
  store_number(lse + row_at(job.lse, batch, token, head), kF32, reference + precise::log(total));
}

// A SIMD group takes one row.
kernel void turn_queries(constant TurnArguments& job [[buffer(0)]],
                         device const float* all_turns [[buffer(1)]],
                         device const uchar* q [[buffer(2)]], device uchar* out [[buffer(3)]],
                         uint3 position [[threadgroup_position_in_grid]],
                         uint simd_lane [[thread_index_in_simdgroup]]) {
  const int64_t place = int64_t(position.x) / job.heads;
  const int64_t batch = place / job.tokens;
  const int64_t token = place % job.tokens;
  const int64_t head = int64_t(position.x) % job.heads;
  const kvx::RopePairs pairs = {job.pairs.count, job.pairs.interleaved};
  device const float* turns = all_turns + place * pairs.count * 2;
  device const uchar* query = q + row_at(job.q, batch, token, head);
  device uchar* turned = out + row_at(job.out, batch, token, head);
  for (int i = int(simd_lane); i < job.dim; i += 32) {
    float value = load_number(query + i * job.q.dim_stride, job.q.type);
    if (i < 2 * pairs.count) {
      const kvx::PairedChannel channel = kvx::paired(pairs, i);
      const float partner = load_number(query + channel.partner * job.q.dim_stride, job.q.type);
      value =
          value * turns[2 * channel.pair] + channel.sign * partner * turns[2 * channel.pair + 1];
    }
    store_number(turned + i * job.out.dim_stride, kF32, value);
  }
}
