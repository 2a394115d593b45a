// Encodes, decodes and moves the rows of kv4, which formats/kv4.h describes.
#pragma once

#include "cpu/kernels/codecs.h"
#include "cpu/kernels/rotation.h"

namespace kvx::KVX_ISA {

// One head of a sequence's centred keys, or values. All rows of floats are padded.
class CentredHead {
 public:
  CentredHead(const StoredRows& stored, Frame frame, int head)
      : stored_(stored), cohorts_(stored.cohorts), frame_(frame.data()), head_(head) {}

  // Multiplies a row by the balance, or divides it.
  template <bool kDivides>
  void apply_balance(float* row) const {
    RowBuffer steps;
    widen_bytes(frame_ + cohorts_.balance_at(head_), steps.values);
    for (int i = 0; i < stored_.dim; i += kLanes) {
      const Floats balance = from_bits(Kv4::balance_bits(truncate(load(steps.values + i))));
      store(row + i, kDivides ? load(row + i) / balance : load(row + i) * balance);
    }
  }

  // Balances and rotates a row.
  void prepare(float* row) const {
    apply_balance<false>(row);
    if (stored_.rotated) rotate_row(row, stored_.dim);
  }

  void read_frame_centre(float* centre) const {
    widen_bytes(frame_ + cohorts_.frame_centre_at(head_), centre);
  }

  // Turns the sum of some rows into their centre, and writes its padded bytes.
  void make_centre(float* sum, uint8_t* bytes) const {
    prepare(sum);
    const Floats greatest = splat(greatest_magnitude(sum, padded(stored_.dim)));
    for (int i = 0; i < padded(stored_.dim); i += kLanes) {
      const Floats centre = Kv4::centre_of(load(sum + i), greatest);
      store(sum + i, centre);
      store(bytes + i, to_bytes(truncate(centre)));
    }
  }

  // The row stays balanced and rotated.
  void decode(int64_t slot, float* row) const {
    const Kv4::Row stored = row_in(slot);
    widen_bytes(stored.centre, row);
    for (int slab = 0; slab < stored_.dim; slab += kGroupValues) {
      std::byte pairs[16];
      copy_codes(stored.record + cohorts_.code_at(stored.member, slab), pairs);
      KVX_UNROLL
      for (int i = 0; i < kGroupValues; i += kLanes) {
        const Ints codes = load_uint8(pairs + i % 16) >> i / 16 * 4 & 15;
        const Floats rest = (to_floats(codes) - Kv4::kZeroCode) * stored.scale;
        store(row + slab + i, rest + load(row + slab + i) * stored.multiple);
      }
    }
    std::fill(row + stored_.dim, row + padded(stored_.dim), 0.0f);
  }

  // The row has been prepared.
  [[gnu::noinline]] void encode(int64_t slot, const float* row, const float* centre,
                                bool is_loose) const {
    auto* const record = reinterpret_cast<std::byte*>(stored_.record(slot, head_));
    Kv4::encode(VectorGroup{row, stored_.dim, record}, VectorGroup{centre, stored_.dim, nullptr},
                cohorts_, cohorts_.member_of(slot), is_loose);
  }

  // Makes one move. A row that leaves its centre behind becomes loose, so none is encoded twice.
  void move(const SlotMove& move) const {
    for (int64_t i = 0; i < move.count; ++i) {
      const int64_t to = move.to + i;
      const int64_t from = move.from + i;
      if (cohorts_.member_of(to | from) == 0 && move.count - i >= cohorts_.tokens) {
        std::memmove(stored_.record(to, head_), stored_.record(from, head_),
                     cohorts_.record_bytes());
        i += cohorts_.tokens - 1;
        continue;
      }
      if (cohorts_.keeps_centre(to, from, move.to) || row_in(from).is_loose) {
        copy(to, from);
        continue;
      }
      RowBuffer row;
      RowBuffer centre;
      decode(from, row.values);
      read_frame_centre(centre.values);
      encode(to, row.values, centre.values, true);
    }
  }

 private:
  void widen_bytes(const uint8_t* bytes, float* values) const {
    decode_row<Int8>(reinterpret_cast<const std::byte*>(bytes), stored_.dim, 1, values);
  }
  Kv4::Row row_in(int64_t slot) const {
    return Kv4::row_in(stored_.record(0, 0), cohorts_, frame_, slot, head_);
  }

  // Collects the 16 bytes that a row has in one slab.
  KVX_INLINE void copy_codes(const uint8_t* first, std::byte* to) const {
    const int apart = cohorts_.code_at(0, 1);
    const int quads_apart = cohorts_.code_at(0, 4);
    KVX_UNROLL
    for (int i = 0; i < 16; ++i) to[i] = std::byte{first[i / 4 * quads_apart + i % 4 * apart]};
  }

  void copy(int64_t to, int64_t from) const {
    uint8_t* const target = stored_.record(to, head_);
    const uint8_t* const source = stored_.record(from, head_);
    const int place = cohorts_.member_of(to);
    const int member = cohorts_.member_of(from);
    const int apart = cohorts_.code_at(0, 1);
    for (int slab = 0; slab < stored_.dim; slab += kGroupValues) {
      for (int quad = slab; quad < slab + 16; quad += 4) {
        uint8_t* const to_codes = target + cohorts_.code_at(place, quad);
        const uint8_t* const from_codes = source + cohorts_.code_at(member, quad);
        for (int i = 0; i < 4; ++i) to_codes[i * apart] = from_codes[i * apart];
      }
    }
    std::memmove(target + cohorts_.scale_at(place), source + cohorts_.scale_at(member), 2);
    target[cohorts_.multiple_at(place)] = source[cohorts_.multiple_at(member)];
    if (place == 0 && member == 0) {
      std::memmove(target + cohorts_.centre_at(), source + cohorts_.centre_at(),
                   padded(stored_.dim));
    }
  }

  const StoredRows& stored_;
  const Cohorts cohorts_;
  const uint8_t* const frame_;
  const int head_;
};

inline void move_centred(const CentredMoveJob& job, int head) {
  const CentredHead rows(job.rows, job.frame, head);
  for (const SlotMove& move : job.moves) rows.move(move);
}

}  // namespace kvx::KVX_ISA
