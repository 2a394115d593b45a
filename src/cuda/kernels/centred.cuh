// Stores and moves the rows of a centred format. Each takes a warp, and room for two rows.
#pragma once

#include "cuda/kernels/rows.cuh"

namespace kvx::cuda {

// One head of a caller's tensor, from one token.
struct CohortSource {
  KVX_INLINE void read(int offset, float* chunks) const {
    read_row(token + offset * rows.token_stride, rows.dim_stride, rows.type, dim,
             chunks - lane_index());
  }

  const TensorArgument& rows;
  const uint8_t* token;
  int dim;
};

KVX_CALLED void store_centred(const StoredArgument& stored, const uint8_t* frame, Slot slot,
                              int head, bool is_whole, CohortSource source, float* two_rows) {
  float* const row = two_rows + lane_index();
  centred_lane(stored, frame, head)
      .store(stored.codes, slot_number(stored, slot), is_whole, source, row,
             row + padded(stored.dim));
}

KVX_INLINE void copy_bytes(uint8_t* to, const uint8_t* from, int count) {
  for (int i = 16 * lane_index(); i < count; i += 16 * kWarp) copy_unit(to + i, from + i, 16);
}

KVX_INLINE void copy_member(Cohorts cohorts, uint8_t* target, int place, const uint8_t* source,
                            int member) {
  for (int i = lane_index(); i < 16 * cohorts.slabs(); i += kWarp) {
    const int channel = i / 16 * kGroupValues + i % 16;
    target[cohorts.code_at(place, channel)] = source[cohorts.code_at(member, channel)];
  }
  if (lane_index() == 0) {
    copy_unit(target + cohorts.scale_at(place), source + cohorts.scale_at(member), 2);
    target[cohorts.multiple_at(place)] = source[cohorts.multiple_at(member)];
  }
  if (place != 0 || member != 0) return;
  copy_bytes(target + cohorts.centre_at(), source + cohorts.centre_at(), padded(cohorts.dim));
}

// A thread block has one warp. It makes all moves in one head, as CentredHead::move does on the
// CPU.
KVX_KERNEL(move_centred, CentredMoveArguments, 1) {
  const StoredArgument& stored = job.stored[blockIdx.y];
  if (!is_centred(stored)) return;
  const Cohorts cohorts = stored.cohorts;
  const int head = static_cast<int>(blockIdx.x);
  const CentredLane<Warp> lane = centred_lane(stored, job.frame, head);
  float* const row = warp_rows(stored.dim) + lane_index();
  float* const centre = row + padded(stored.dim);
  for (int64_t m = 0; m < job.count; ++m) {
    const MoveArgument move = job.moves[m];
    for (int64_t i = 0; i < move.count; ++i) {
      const int64_t to = move.to + i;
      const int64_t from = move.from + i;
      uint8_t* const target = stored.codes + cohorts.record_at(to, head);
      const Kv4::Row source = Kv4::row_in(stored.codes, cohorts, job.frame, from, head);
      if (cohorts.member_of(to | from) == 0 && move.count - i >= cohorts.tokens) {
        copy_bytes(target, source.record, cohorts.record_bytes());
        i += cohorts.tokens - 1;
      } else if (source.is_loose || cohorts.keeps_centre(to, from, move.to)) {
        copy_member(cohorts, target, cohorts.member_of(to), source.record, source.member);
      } else {
        lane.read_frame_centre(centre);
        lane.decode(stored.codes, from, row);
        lane.encode(stored.codes, to, row, centre, true);
      }
      __syncthreads();  // The next move may overwrite what a lane still reads.
    }
  }
}

}  // namespace kvx::cuda
