// One head of a tile of 4-bit keys or values, with a byte for each code and its centre as floats.
// That is made once for all the bundles of a prefill.
#pragma once

#include "cpu/kernels/integer/side.h"

namespace kvx::KVX_ISA {

template <bool kOfValues>
class UnpackedTile {
 public:
  UnpackedTile(const IntegerSide& side, int bundles, Arena& arena)
      : side_(side),
        is_used_(kUnpacksNibbles && side.format.has_nibbles && bundles >= kLeastBundles),
        words_(arena.take<int32_t>(is_used_ ? side.slabs * kSlabWords<Packing::kNone> : 0)),
        centre_(arena.take(is_used_ ? side.slabs * kSlab : 0)) {}

  // Whether a bundle of so many rows reads this, and not the side itself.
  bool serves(int rows) const { return kUnpacksNibbles && is_used_ && rows == kIntegerRows; }

  // Comes after the side has opened a head.
  void open() {
    if (!serves(kIntegerRows)) return;
    unpack_slabs<kOfValues>(side_.all_slabs(), words_);
    const std::span<const TileCentre> centres = side_.centres();
    if (centres.empty()) return;
    const std::byte* const values = (kOfValues ? centres.back() : centres.front()).values;
    for (int i = 0; i < side_.slabs * kSlab; i += kLanes) {
      store(centre_ + i, load_centre<false>(values, i));
    }
  }

  Slabs slabs() const {
    Slabs slabs = side_.all_slabs();
    slabs.words = words_;
    return slabs;
  }
  // It is the one that the products take: the first of the keys, or the last of the values.
  const std::byte* centre() const { return reinterpret_cast<const std::byte*>(centre_); }

 private:
  static constexpr int kLeastBundles = 4;

  const IntegerSide& side_;
  const bool is_used_;
  int32_t* const words_;
  float* const centre_;
};

}  // namespace kvx::KVX_ISA
