// Copies slots within a layer's planes. A thread owns one column of every slot and takes the moves
// in order, so they may overlap. It reads several slots before it writes them, to hide latency.
#include "metal/shaders/rows.metal"

template <typename Word>
KVX_INLINE void move_column(constant MoveArguments& job, device uchar* plane, int slot_bytes,
                            int column) {
  constexpr int kAtOnce = 16;
  const int64_t words = slot_bytes / int(sizeof(Word));
  if (column >= words) return;
  device Word* slots = reinterpret_cast<device Word*>(plane) + column;
  int move = 0;
  int done = 0;  // slots of that move
  while (move < job.count) {
    Word held[kAtOnce];
    int targets[kAtOnce];
    KVX_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      targets[i] = -1;
      if (move == job.count) continue;
      targets[i] = job.moves[move].to + done;
      held[i] = slots[(job.moves[move].from + done) * words];
      if (++done < job.moves[move].count) continue;
      done = 0;
      ++move;
    }
    KVX_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (targets[i] >= 0) slots[targets[i] * words] = held[i];
    }
  }
}

kernel void move_slots(constant MoveArguments& job [[buffer(0)]], device uchar* keys [[buffer(1)]],
                       device uchar* values [[buffer(2)]], device uchar* key_scales [[buffer(3)]],
                       device uchar* value_scales [[buffer(4)]],
                       uint3 position [[threadgroup_position_in_grid]],
                       uint simd_lane [[thread_index_in_simdgroup]]) {
  const int which = int(position.y);
  const int column = int(position.x * 32u + simd_lane);
  device uchar* plane = keys;
  if (which == 1) plane = values;
  if (which == 2) plane = key_scales;
  if (which == 3) plane = value_scales;
  const int slot_bytes = job.slot_bytes[which];
  if (slot_bytes % 4 == 0) {
    move_column<uint>(job, plane, slot_bytes, column);
  } else {
    move_column<uchar>(job, plane, slot_bytes, column);
  }
}

// Copies the start of a layer's planes into their successors. Buffers are whole pages, and so whole
// words. Metal takes it to write both, so it also orders the uses of two that share their pages.
kernel void copy_planes(constant GrowArguments& job [[buffer(0)]], device uint4* keys [[buffer(1)]],
                        device uint4* values [[buffer(2)]], device uint4* key_scales [[buffer(3)]],
                        device uint4* value_scales [[buffer(4)]],
                        device uint4* old_keys [[buffer(5)]],
                        device uint4* old_values [[buffer(6)]],
                        device uint4* old_key_scales [[buffer(7)]],
                        device uint4* old_value_scales [[buffer(8)]],
                        uint3 position [[threadgroup_position_in_grid]],
                        uint simd_index [[simdgroup_index_in_threadgroup]],
                        uint simd_lane [[thread_index_in_simdgroup]]) {
  const int64_t word = int64_t(position.x) * kCopyThreads + int64_t(32u * simd_index + simd_lane);
  if (word < job.words[0]) keys[word] = old_keys[word];
  if (word < job.words[1]) values[word] = old_values[word];
  if (word < job.words[2]) key_scales[word] = old_key_scales[word];
  if (word < job.words[3]) value_scales[word] = old_value_scales[word];
}
