// How the decode kernel finds a row's groups, and the numbers that scale them.
#pragma once

#include "cpu/kernels/stream.h"

namespace kvx::KVX_ISA {

// A row that is no whole number of groups ends with one that overlaps the one before it, so that
// no load leaves the row. Queries and sums have a place for each value of each group.
struct Groups {
  Groups(const StoredRows& stored, int values_, int bytes)
      : values(values_),
        count(static_cast<int>(ceil_div(stored.dim, values))),
        last_value(stored.dim - values),
        last_byte(static_cast<int>(info(stored.format).row_bytes(stored.dim)) - bytes),
        step(bytes),
        header_step(bytes) {
    const FormatInfo& format = info(stored.format);
    if (!is_one_group(format.row_shape, stored.dim)) return;
    last_value = 2 * last_byte;  // A byte has two codes.
    step -= format.header_bytes;
    header_step = 0;
  }

  int first_value(int group) const { return std::min(group * values, last_value); }

  int values;       // in a group
  int count;        // of groups in a row
  int last_value;   // the first value of the last group
  int last_byte;    // where the last group starts
  int step;         // the bytes from one group's codes to the next's
  int header_step;  // the same for their headers; 0 where a whole row has one header
};

// The two float16 numbers that start each group of a tile, as floats: the factor, then the offset
// or, without one, garbage. Gathering them through memory keeps the vector units for the products.
class Headers {
 public:
  KVX_INLINE Headers(const Tile& tile, int64_t offset, const Groups& groups) {
    const int count = groups.count;
    const int step = groups.header_step;
    uint32_t words[kMaxDim / kGroupValues * kTile];
    for (int group = 0; group < count; ++group, offset += step) {
      volatile uint32_t* const to = words + group * kTile;
      KVX_UNROLL
      for (int t = 0; t < kTile; ++t) to[t] = load<uint32_t>(tile.slots[t] + offset);
    }
    for (int group = 0; group < count; ++group) {
      KVX_UNROLL
      for (int i = 0; i < 2 * kTile; i += kLanes) {
        store(numbers_[group] + i, from_float16(load<Halves>(words + group * kTile + i / 2)));
      }
    }
  }

  KVX_INLINE Floats factor(int64_t group, int token) const {
    return splat(numbers_[group][2 * token]);
  }

  // Lays out a group's factors as [token][kCopies], and returns the index-th vector of that. With
  // kSecond = 1 it takes the offsets.
  template <int kCopies, int kSecond, int kPart = 0>
  KVX_INLINE Floats spread(int group, int index) const {
    constexpr int kParts = std::max(kCopies / 2, 1);
    constexpr int kFloats = 2 * kLanes / kCopies;
    if constexpr (kPart + 1 < kParts) {
      if (index % kParts != kPart) return spread<kCopies, kSecond, kPart + 1>(group, index);
    }
    const float* const at = numbers_[group] + (index - kPart) * kFloats;
    return shuffle<Spread<kCopies, kPart * kFloats + kSecond>>(load(at),
                                                               load(at + (kCopies == 1) * kLanes));
  }

 private:
  template <int kCopies, int kFirst>
  struct Spread {
    static constexpr int of(int lane) { return kFirst + lane / kCopies * 2; }
  };

  alignas(64) float numbers_[kMaxDim / kGroupValues][2 * kTile];
};

// Takes the place of Headers where 4-bit codes are looked up in a vector of their 16 values.
template <class L>
class Tables {
 public:
  KVX_INLINE Tables(const Tile& tile, int64_t offset, const Groups& groups) {
    const int count = groups.count;
    const int step = groups.header_step;
    for (int first = 0; first < count; first += 4, offset += 4 * step) {
      float* const numbers = numbers_[first / 4];
      if (L::kBytes % 4 == 0 && step == L::kBytes && first + 4 <= count) {
        // One vector reaches the headers of four groups.
        KVX_UNROLL
        for (int t = 0; t < kTile; t += 2) {
          const Floats words =
              shuffle<FourHeaders>(load(tile.slots[t] + offset), load(tile.slots[t + 1] + offset));
          store(numbers + 8 * t, from_float16(load<Halves>(&words)));
        }
        continue;
      }
      uint32_t words[4 * kTile] = {};
      for (int group = 0; group < std::min(count - first, 4); ++group) {
        volatile uint32_t* const to = words + group;
        KVX_UNROLL
        for (int t = 0; t < kTile; ++t) {
          to[4 * t] = load<uint32_t>(tile.slots[t] + offset + group * step);
        }
      }
      KVX_UNROLL
      for (int t = 0; t < kTile; t += 2) {
        store(numbers + 8 * t, from_float16(load<Halves>(words + 4 * t)));
      }
    }
  }

  KVX_INLINE Floats decode(const std::byte* codes, int part, uint64_t group, int token) const {
    const float* const header = numbers_[group / 4] + group % 4 * 2 + 8 * token;
    Floats table;
    for (int code = 0; code < kLanes; ++code) table[code] = code + L::kLeastCode;
    table = L::kHasOffset ? mul_add(table, splat(header[0]), splat(header[1])) : table * header[0];
    const auto pairs = load_uint8(codes + L::kNibblesAt);
    return look_up(table, part == 0 ? pairs : pairs >> 4);
  }

 private:
  struct FourHeaders {
    static constexpr int of(int lane) { return lane / 4 % 2 * kLanes + lane % 4 * (L::kBytes / 4); }
  };

  alignas(64) float numbers_[kMaxDim / kGroupValues / 4][8 * kTile];
};

// Takes the place of Headers for a format whose groups have no factor.
struct NoHeaders {
  KVX_INLINE NoHeaders(const Tile&, int64_t, const Groups&) {}
};

}  // namespace kvx::KVX_ISA
