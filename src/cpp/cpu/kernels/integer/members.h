// Stages single members of cohorts, for a tile whose tokens come from all over a sequence. The
// slabs then are those of a cohort of 32, which formats/cohorts.h describes.
#pragma once

#include "cpu/kernels/integer/products.h"

namespace kvx::KVX_ISA {

KVX_INLINE const uint8_t* first_code(const Kv4::Row& row) {
  return row.record + row.cohorts.code_at(row.member, 0);
}

inline void stage_key_members(const Kv4::Row* rows, Cohorts cohorts, int32_t* slabs) {
  const int steps = cohorts.slabs() * kSteps / 2;
  const int64_t step_bytes = cohorts.tokens * sizeof(int32_t);
  for (int t = 0; t < kSlab; ++t) {
    const uint8_t* word = first_code(rows[t]);
    for (int step = 0; step < steps; step += 4) {
      KVX_UNROLL
      for (int i = 0; i < 4; ++i, word += step_bytes) {
        slabs[(step + i) * kSlab + t] = load<int32_t>(word);
      }
    }
  }
}

// A word has a byte of each of four members, both in a record and in the slabs.
inline void stage_value_members(const Kv4::Row* rows, Cohorts cohorts, int32_t* slabs) {
  constexpr int kStepWords = kSlab / 2;
  for (int first = 0; first < kSlab; first += 4) {
    const uint8_t* steps[4];
    KVX_UNROLL
    for (int i = 0; i < 4; ++i) {
      // These loads start at the member's own byte. They may end in the record's scales.
      steps[i] = first_code(rows[first + i]);
    }
    int32_t* to = slabs + first / 4 * kStepWords;
    for (int slab = 0; slab < cohorts.slabs(); ++slab, to += kSlabWords<Packing::kNibbles>) {
      KVX_UNROLL
      for (int word = 0; word < kStepWords; word += kLanes) {
        const int64_t at = slab * cohorts.slab_bytes() + word * sizeof(int32_t);
        Bits joined{};
        KVX_UNROLL
        for (int i = 0; i < 4; ++i) joined |= (load<Bits>(steps[i] + at) & 0xff) << 8 * i;
        store(to + word, joined);
      }
    }
  }
}

}  // namespace kvx::KVX_ISA
