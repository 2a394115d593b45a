// Runs the codecs of formats/ over whole rows, and finds a format's kernels at run time.
#pragma once

#include "cpu/kernels/loads.h"

namespace kvx::KVX_ISA {

// Rows of floats are padded with zeros to whole groups.
constexpr int padded(int dim) { return (dim + kGroupValues - 1) / kGroupValues * kGroupValues; }

// Returns Entry<Codec>::kValue for the format's codec.
template <template <class> class Entry>
inline const auto& for_format(Format format) {
#define KVX_ENTRY(Codec) Entry<Codec>::kValue,
  static constexpr std::array kTable{KVX_FORMATS(KVX_ENTRY)};
#undef KVX_ENTRY
  return kTable[static_cast<int>(format)];
}

// The `group` that a codec's encode takes. formats/codec.h describes its members.
struct VectorGroup {
  const float* floats;
  int count;
  std::byte* bytes;

  KVX_INLINE Floats values(int first) const {
    if (first % kLanes == 0) return load(floats + first);
    // This load would otherwise reach past the row.
    Floats some{};
    std::memcpy(&some, floats + first, std::min(kLanes, padded(first) - first) * sizeof(float));
    return some;
  }

  KVX_INLINE static Floats lane_numbers() {
    Floats numbers{};
    for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
    return numbers;
  }

  KVX_INLINE Floats greatest_magnitude() const {
    return splat(KVX_ISA::greatest_magnitude(floats, padded(count)));
  }
  KVX_INLINE static Floats fold_max(Floats x) { return KVX_ISA::fold_max(x); }
  KVX_INLINE static Ints fold_sum(Ints x) { return KVX_ISA::fold_sum(x); }
  KVX_INLINE static bool any(Ints comparison) { return KVX_ISA::any(comparison); }

  KVX_INLINE static Ints evens(Ints a, Ints b) {
    return (Ints)shuffle<EverySecond<0>>((Floats)a, (Floats)b);
  }
  KVX_INLINE static Ints odds(Ints a, Ints b) {
    return (Ints)shuffle<EverySecond<1>>((Floats)a, (Floats)b);
  }

  template <class Vector>
  KVX_INLINE void store(int at, Vector x, int lanes) const {
    if (lanes >= kLanes) {
      KVX_ISA::store(bytes + at, x);
    } else if (lanes == 1) {
      KVX_ISA::store(bytes + at, x[0]);
    } else {
      const Vector in_memory = x;
      std::memcpy(bytes + at, &in_memory, lanes * sizeof x[0]);
    }
  }

  KVX_INLINE void scatter(Cohorts cohorts, int member, int first, Bytes x) const {
    for (int quad = 0; quad < kLanes; quad += 4) {
      std::byte* const to = bytes + cohorts.code_at(member, first + quad);
      const int apart = cohorts.code_at(0, 1);
      for (int i = 0; i < 4; ++i) to[i * apart] = std::byte{x[quad + i]};
    }
  }
};

// `values` is padded, and already divided by the row's scale.
template <class Codec>
void encode_row(const float* values, int dim, std::byte* codes) {
  if (is_one_group(Codec::kRowShape, dim)) return Codec::encode(VectorGroup{values, dim, codes});
  int done = 0;
  for (; done + kGroupValues <= dim; done += kGroupValues, codes += Codec::kGroupBytes) {
    Codec::encode(VectorGroup{values + done, kGroupValues, codes});
  }
  if (Codec::kRowShape == RowShape::kAnySize && done < dim) {
    std::byte tail[Codec::kGroupBytes];
    Codec::encode(VectorGroup{values + done, kGroupValues, tail});
    std::memcpy(codes, tail, row_bytes<Codec>(dim - done));
  }
}

template <class L>
KVX_INLINE void decode_group(const std::byte* group, float scale, float* values) {
  Floats factor = splat(scale * L::kUnit);
  if constexpr (L::kHasFactor) factor *= L::factor(group);
  KVX_UNROLL
  for (int part = 0; part < kGroupValues / kLanes; ++part) {
    store(values + part * kLanes, L::decode(group, part) * factor);
  }
}

// Writes a padded row to `values`.
template <class Codec>
void decode_row(const std::byte* codes, int dim, [[maybe_unused]] float scale, float* values) {
  using L = Loads<Codec>;
  if constexpr (!kHasLoads<Codec>) {
    const auto* const row = reinterpret_cast<const uint8_t*>(codes);
    for (int i = 0; i < dim; ++i) values[i] = decode_value<Codec>(row, dim, i) * scale;
  } else if constexpr (L::kHasOffset) {
    L::decode_row(codes, dim, values);
  } else {
    int done = 0;
    for (; done + kGroupValues <= dim; done += kGroupValues, codes += L::kBytes) {
      decode_group<L>(codes, scale, values + done);
    }
    if (done < dim) {
      std::byte tail[L::kBytes] = {};
      std::memcpy(tail, codes, row_bytes<Codec>(dim - done));
      decode_group<L>(tail, scale, values + done);
    }
  }
  if (dim % kGroupValues != 0) std::fill(values + dim, values + padded(dim), 0.0f);
}

struct RowCodec {
  void (*decode)(const std::byte* codes, int dim, float scale, float* values);
  void (*encode)(const float* values, int dim, std::byte* codes);
  float greatest_code;
};

template <class Codec>
struct RowCodecOf {
  static constexpr RowCodec kValue{decode_row<Codec>, encode_row<Codec>, Codec::kGreatestCode};
};

// Centred rows need more than their codes, so centred.h encodes and decodes them.
template <>
struct RowCodecOf<Kv4> {
  static constexpr RowCodec kValue{};
};

struct alignas(64) RowBuffer {
  float values[kMaxDim];
};

inline const RowCodec& row_codec(Format format) { return for_format<RowCodecOf>(format); }

}  // namespace kvx::KVX_ISA
