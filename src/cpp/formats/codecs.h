// The list of codecs.
#pragma once

#include "formats/floats.h"
#include "formats/ggml.h"
#include "formats/int4.h"
#include "formats/int8.h"

namespace kvx::KVX_ISA {

// Entry<C>::kValue of every codec C, indexed by format.
template <template <class> class Entry, class... Codecs>
constexpr auto table_of() {
  std::array<std::remove_const_t<decltype(Entry<Float32>::kValue)>, std::size(kFormats)> table{};
  ((table[static_cast<int>(Codecs::kFormat)] = Entry<Codecs>::kValue), ...);
  return table;
}

template <template <class> class Entry>
inline const auto& for_format(Format format) {
  static constexpr auto kTable =
      table_of<Entry, Float32, Float16, BFloat16, Int8, Fp8, Q8_0, Q4_0, Int4>();
  return kTable[static_cast<int>(format)];
}

}  // namespace kvx::KVX_ISA
