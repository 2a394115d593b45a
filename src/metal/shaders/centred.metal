// Moves the rows of a centred format of KVX_DIM values. A SIMD group makes all the moves in one
// head, in order, as CentredHead::move does on the CPU.
#include "metal/shaders/rows.metal"

// Records, and their centres, start and end at multiples of 4 bytes.
KVX_INLINE void copy_words(device uchar* to, device const uchar* from, int bytes, int lane) {
  for (int i = lane; i < bytes / 4; i += 32) {
    reinterpret_cast<device uint*>(to)[i] = reinterpret_cast<device const uint*>(from)[i];
  }
}

KVX_INLINE void copy_member(Cohorts cohorts, device uchar* target, int place,
                            device const uchar* source, int member, int lane) {
  for (int i = lane; i < 16 * cohorts.slabs(); i += 32) {
    const int channel = i / 16 * kGroupValues + i % 16;
    target[cohorts.code_at(place, channel)] = source[cohorts.code_at(member, channel)];
  }
  if (lane < 2) target[cohorts.scale_at(place) + lane] = source[cohorts.scale_at(member) + lane];
  if (lane == 0) target[cohorts.multiple_at(place)] = source[cohorts.multiple_at(member)];
  if (place != 0 || member != 0) return;
  copy_words(target + cohorts.centre_at(), source + cohorts.centre_at(),
             cohorts.slabs() * kGroupValues, lane);
}

kernel void move_centred(constant CentredMoveArguments& job [[buffer(0)]],
                         device uchar* codes [[buffer(1)]], device const uchar* frame [[buffer(2)]],
                         uint3 position [[threadgroup_position_in_grid]],
                         uint simd_lane [[thread_index_in_simdgroup]]) {
  const int head = int(position.x);
  const int lane = int(simd_lane);
  const CentredLane<Warp> centred = centred_lane<KVX_DIM>(job.stored, frame, head, lane);
  const Cohorts cohorts = centred.cohorts;
  for (int index = 0; index < job.list.count; ++index) {
    constant MoveArgument& move = job.list.moves[index];
    for (int i = 0; i < move.count; ++i) {
      const int to = move.to + i;
      const int from = move.from + i;
      device uchar* target = codes + cohorts.record_at(to, head);
      const Kv4::Row source = Kv4::row_in(codes, cohorts, frame, from, head);
      if (cohorts.member_of(to | from) == 0 && move.count - i >= cohorts.tokens) {
        copy_words(target, source.record, cohorts.record_bytes(), lane);
        i += cohorts.tokens - 1;
      } else if (source.is_loose || cohorts.keeps_centre(to, from, move.to)) {
        copy_member(cohorts, target, cohorts.member_of(to), source.record, source.member, lane);
      } else {
        float row[chunks_of(KVX_DIM)];
        float centre[chunks_of(KVX_DIM)];
        centred.read_frame_centre(centre);
        centred.decode(codes, from, row);
        centred.encode(codes, to, row, centre, true);
      }
      simdgroup_barrier(mem_flags::mem_device);  // The next row may overwrite this one's source.
    }
  }
}
