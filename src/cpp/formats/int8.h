// int8: symmetric codes from -127 to 127, times the row's scale. Ties round to even.
#pragma once

#include "formats/codec.h"

namespace KVX_CODEC_NAMESPACE {

struct Int8 {
  KVX_FORMAT_NAMES("int8", "i8")
  KVX_CONSTANT Element kCodeType = kI8;
  KVX_CONSTANT RowShape kRowShape = RowShape::kAnySize;
  KVX_CONSTANT int kHeaderBytes = 0;
  KVX_CONSTANT int kGroupBytes = kGroupValues;
  KVX_CONSTANT Scaling kScaling = Scaling::kPerToken;
  KVX_CONSTANT int kGreatestCode = 127;
  KVX_CONSTANT bool kRotates = true;
  KVX_CONSTANT bool kKeepsExactTokens = false;

  KVX_INLINE static float decode(KVX_GLOBAL const uint8_t* group, int i) {
    return float(int8_t(group[i]));
  }

  template <class Group>
  KVX_INLINE static void encode(Group group) {
    for (int i = 0; i < group.count; i += kLanes) {
      const Floats x = confine(group.values(i), float(-kGreatestCode), float(kGreatestCode));
      group.store(i, to_bytes(round_to_even(x)), group.count - i);
    }
  }
};

}  // namespace KVX_CODEC_NAMESPACE
