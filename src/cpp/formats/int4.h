// int4: a group is a float16 step, a float16 offset, and codes from 0 to 15, two to a byte with the
// earlier one low. A value is its code times the step, plus the offset. It has the range of
// float16.
#pragma once

#include "formats/codec.h"

namespace KVX_CODEC_NAMESPACE {

struct Int4 {
  KVX_FORMAT_NAMES("int4", "i4")
  KVX_CONSTANT Element kCodeType = kU8;
  KVX_CONSTANT RowShape kRowShape = RowShape::kGroupsOrOne;
  KVX_CONSTANT int kHeaderBytes = 4;
  KVX_CONSTANT int kGroupBytes = kHeaderBytes + kGroupValues / 2;
  KVX_CONSTANT Scaling kScaling = Scaling::kNone;
  KVX_CONSTANT int kGreatestCode = 0;
  KVX_CONSTANT bool kRotates = true;
  KVX_CONSTANT bool kKeepsExactTokens = true;

  KVX_CONSTANT int kStepAt = 0;
  KVX_CONSTANT int kOffsetAt = 2;

  // Where code `i` lies in a group.
  static KVX_CONSTEXPR int byte_of(int i) { return kHeaderBytes + i / 2; }
  static KVX_CONSTEXPR int shift_of(int i) { return i % 2 * 4; }

  KVX_INLINE static float decode(KVX_GLOBAL const uint8_t* group, int i) {
    const int nibble = group[byte_of(i)] >> shift_of(i) & 15;
    return float(nibble) * load_float16(group + kStepAt) + load_float16(group + kOffsetAt);
  }

  // The codes are made with the step and the offset as they are stored.
  struct Header {
    Floats step;
    Floats offset;
  };

  template <class Group>
  KVX_INLINE static Header store_header(Group group) {
    Floats greatest = splat(-INFINITY);
    Floats negated_least = splat(-INFINITY);
    Ints has_nan = Ints();
    for (int i = 0; i < group.count; i += kLanes) {
      const Floats x = group.values(i);
      has_nan |= x != x;
      // greater_of ignores NaN, and so the lanes past the group's end.
      const Floats in_group = group.lane_numbers() < float(group.count - i) ? x : splat(NAN);
      greatest = greater_of(in_group, greatest);
      negated_least = greater_of(-in_group, negated_least);
    }
    // Adding 0 makes -0 into 0, whichever of the two came first.
    const Floats top = within_float16(group.fold_max(greatest) + 0.0f);
    const Floats least = group.any(has_nan) ? splat(NAN) : -group.fold_max(negated_least) + 0.0f;
    const Floats bottom = within_float16(least);
    const Floats exact_step = (top - bottom) / 15.0f;
    // Processors differ in the sign that they give a new NaN.
    const Halves step_bits = to_float16(exact_step == exact_step ? exact_step : splat(NAN));
    const Halves offset_bits = to_float16(bottom);
    group.store(kStepAt, step_bits, 1);
    group.store(kOffsetAt, offset_bits, 1);
    return Header{from_float16(step_bits), from_float16(offset_bits)};
  }

  // The codes from `first` on. Those past the group's end are 0.
  template <class Group>
  KVX_INLINE static Ints codes(Group group, int first, Header header) {
    const Floats steps = (within_float16(group.values(first)) - header.offset) / header.step;
    const Ints code = round_to_even(confine(steps, 0.0f, 15.0f));
    return group.lane_numbers() < float(group.count - first) ? code : Ints();
  }

  template <class Group>
  KVX_INLINE static void encode(Group group) {
    const Header header = store_header(group);
    const int end = row_bytes<Int4>(group.count);
    for (int i = 0; i < group.count; i += 2 * kLanes) {
      const Ints earlier = codes(group, i, header);
      const Ints later = codes(group, i + kLanes, header);
      const Ints pairs = group.evens(earlier, later) | group.odds(earlier, later) << 4;
      group.store(byte_of(i), to_bytes(pairs), end - byte_of(i));
    }
  }
};

}  // namespace KVX_CODEC_NAMESPACE
