// How both kinds of GPU store and read the rows of kv4, in the chunks of warp.h. The codes are
// those that cpu/kernels/centred.h makes.
#pragma once

#include "formats/kv4.h"
#include "formats/warp.h"

namespace kvx {

// One head of a sequence's centred keys, or values, as one lane sees it.
template <class Warp>
struct CentredLane {
  Cohorts cohorts;
  KVX_GLOBAL const uint8_t* frame;
  int head;
  int lane;
  bool is_rotated;

  // Multiplies a row by the balance, or divides it.
  KVX_INLINE void apply_balance(KVX_THREAD float* chunks, bool divides) const {
    KVX_UNROLL_FOR_SIZE
    for (int chunk = 0; chunk < cohorts.slabs(); ++chunk) {
      const float balance =
          from_bits(Kv4::balance_bits(frame_byte(cohorts.balance_at(head), chunk)));
      const float x = chunks[chunk * Warp::kChunkStride];
      chunks[chunk * Warp::kChunkStride] = divides ? x / balance : x * balance;
    }
  }

  // The row stays balanced and rotated.
  KVX_INLINE void decode(KVX_GLOBAL const uint8_t* plane, int64_t slot,
                         KVX_THREAD float* chunks) const {
    const Kv4::Row row = Kv4::row_in(plane, cohorts, frame, slot, head);
    KVX_UNROLL_FOR_SIZE
    for (int chunk = 0; chunk < cohorts.slabs(); ++chunk) {
      const int i = chunk * kLanes + lane;
      chunks[chunk * Warp::kChunkStride] = i < cohorts.dim ? row.value(i) : 0.0f;
    }
  }

  // `source.read(offset, chunks)` gives the row of the token that is `offset` after the slot's.
  // With `is_whole`, each member of the cohort works out the same centre, so no warp waits for
  // another.
  template <class Source>
  KVX_INLINE void store(KVX_GLOBAL uint8_t* plane, int64_t slot, bool is_whole, Source source,
                        KVX_THREAD float* row, KVX_THREAD float* centre) const {
    if (is_whole) {
      sum_cohort(source, cohorts.member_of(slot), row, centre);
      make_centre(plane, slot, centre);
    } else {
      read_frame_centre(centre);
    }
    source.read(0, row);
    KVX_UNROLL_FOR_SIZE
    for (int chunk = 0; chunk < cohorts.slabs(); ++chunk) {
      row[chunk * Warp::kChunkStride] = Kv4::admit(row[chunk * Warp::kChunkStride]);
    }
    prepare(row);
    encode(plane, slot, row, centre, !is_whole);
  }

  KVX_INLINE void read_frame_centre(KVX_THREAD float* centre) const {
    KVX_UNROLL_FOR_SIZE
    for (int chunk = 0; chunk < cohorts.slabs(); ++chunk) {
      centre[chunk * Warp::kChunkStride] = float(frame_byte(cohorts.frame_centre_at(head), chunk));
    }
  }

  // The row is balanced and rotated.
  KVX_INLINE void encode(KVX_GLOBAL uint8_t* plane, int64_t slot, KVX_THREAD const float* row,
                         KVX_THREAD const float* centre, bool is_loose) const {
    KVX_GLOBAL uint8_t* record = plane + cohorts.record_at(slot, head);
    const WarpGroup<Warp> row_group = {row, cohorts.dim, lane, record};
    const WarpGroup<Warp> centre_group = {centre, cohorts.dim, lane, record};
    Kv4::encode(row_group, centre_group, cohorts, cohorts.member_of(slot), is_loose);
  }

  KVX_INLINE int32_t frame_byte(int start, int chunk) const {
    const int i = chunk * kLanes + lane;
    return i < cohorts.dim ? int32_t(int8_t(frame[start + i])) : 0;
  }

  KVX_INLINE void prepare(KVX_THREAD float* row) const {
    apply_balance(row, false);
    if (is_rotated) rotate_chunks<Warp>(row, cohorts.dim, lane);
  }

  template <class Source>
  KVX_INLINE void sum_cohort(Source source, int own_member, KVX_THREAD float* row,
                             KVX_THREAD float* sum) const {
    KVX_UNROLL_FOR_SIZE
    for (int chunk = 0; chunk < cohorts.slabs(); ++chunk) sum[chunk * Warp::kChunkStride] = 0.0f;
    for (int member = 0; member < cohorts.tokens; ++member) {
      source.read(member - own_member, row);
      KVX_UNROLL_FOR_SIZE
      for (int chunk = 0; chunk < cohorts.slabs(); ++chunk) {
        sum[chunk * Warp::kChunkStride] +=
            Kv4::share_of_centre(Kv4::admit(row[chunk * Warp::kChunkStride]));
      }
    }
  }

  // Turns a cohort's sum into its centre, which its first member also stores.
  KVX_INLINE void make_centre(KVX_GLOBAL uint8_t* plane, int64_t slot,
                              KVX_THREAD float* sum) const {
    prepare(sum);
    KVX_GLOBAL uint8_t* bytes = plane + cohorts.record_at(slot, head) + cohorts.centre_at();
    const WarpGroup<Warp> group = {sum, cohorts.dim, lane, bytes};
    const float greatest = group.greatest_magnitude();
    KVX_UNROLL_FOR_SIZE
    for (int chunk = 0; chunk < cohorts.slabs(); ++chunk) {
      const float centre = Kv4::centre_of(sum[chunk * Warp::kChunkStride], greatest);
      sum[chunk * Warp::kChunkStride] = centre;
      if (cohorts.member_of(slot) == 0) bytes[chunk * kLanes + lane] = to_bytes(truncate(centre));
    }
  }
};

}  // namespace kvx
