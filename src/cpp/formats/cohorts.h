// Where a centred format keeps its bytes. This header is portable: see base/portable.h.
//
// A *cohort* is 32 consecutive slots of one block, or 16, and those are its *members*. Their bytes
// in a plane are one *record* for each head, which has:
//
//   the codes      in *slabs* of 32 channels. A byte has channel c of its slab low, and c + 16 high
//   the scales     two bytes for each member
//   the multiples  one signed byte for each member
//   the centre     one signed byte for each channel
//
// A slab of keys is [c / 4][member][c % 4], and one of values is [member / 4][c][member % 4]. So
// four bytes in a row are what one lane of a dot product sums, and the CPU has nothing to
// rearrange.
//
// A *frame* belongs to a sequence and a layer. For each head it has a balance and then a centre,
// with one signed byte for each channel. Any bytes are valid, in a frame and in a record.
#pragma once

#include "formats/traits.h"

namespace kvx {

KVX_CONSTANT int kMostCohortTokens = 32;
KVX_CONSTANT int kLeastCohortTokens = kMostCohortTokens / 2;
// A balance counts in this many steps for each power of 2.
KVX_CONSTANT int kBalanceSteps = 8;

struct Cohorts {
  KVX_CONSTEXPR int slabs() const { return (dim + kGroupValues - 1) / kGroupValues; }
  KVX_CONSTEXPR int slab_bytes() const { return tokens * kGroupValues / 2; }
  KVX_CONSTEXPR int record_bytes() const { return centre_at() + slabs() * kGroupValues; }
  KVX_CONSTEXPR int member_of(int64_t slot) const { return int(slot & (tokens - 1)); }
  // Where a slot's record starts in the plane.
  KVX_CONSTEXPR int64_t record_at(int64_t slot, int head) const {
    return ((slot >> (tokens == kLeastCohortTokens ? 4 : 5)) * heads + head) * record_bytes();
  }

  // These count from the start of a record.
  KVX_CONSTEXPR int code_at(int member, int channel) const {
    const int slab = channel / kGroupValues * slab_bytes();
    const int c = channel % 16;
    if (of_values != 0) return slab + member / 4 * 64 + c * 4 + member % 4;
    return slab + c / 4 * 4 * tokens + member * 4 + c % 4;
  }
  KVX_CONSTEXPR int scale_at(int member) const { return slabs() * slab_bytes() + 2 * member; }
  KVX_CONSTEXPR int multiple_at(int member) const { return scale_at(tokens) + member; }
  KVX_CONSTEXPR int centre_at() const { return multiple_at(tokens); }

  // These count from the start of a layer's frame, which has that of its keys first.
  KVX_CONSTEXPR int balance_at(int head) const { return frame_start + 2 * head * dim; }
  KVX_CONSTEXPR int frame_centre_at(int head) const { return balance_at(head) + dim; }
  KVX_CONSTEXPR int frame_end() const { return balance_at(heads); }

  // Whether the tokens [begin, end) of a table include all of the cohort that has `token`.
  KVX_CONSTEXPR bool has_whole(int64_t begin, int64_t end, int64_t token) const {
    return token - member_of(token) >= begin && token - member_of(token) + tokens <= end;
  }

  // A move that takes the first member of a cohort to the first slot of another takes the centre
  // along. This says whether a row finds its centre at its target, in a move that has
  // `first_target`.
  KVX_CONSTEXPR bool keeps_centre(int64_t to, int64_t from, int64_t first_target) const {
    return to - member_of(to) == from - member_of(from) ||
           (member_of(to) == member_of(from) && to - member_of(to) >= first_target);
  }

  int32_t tokens;  // 0 for a format that is not centred
  int32_t heads;
  int32_t dim;
  int32_t of_values;
  int32_t frame_start;
};

}  // namespace kvx
