// Reading and filling a caller's structs, which may be of any version. kvx/kvx.h has the rules.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "kvx/kvx.h"

namespace kvx::capi {

// The size that a struct had when it was first released. Adding a field changes nothing here.
template <class Struct>
struct FirstVersion;

#define KVX_FIRST_VERSION_ENDS_WITH(Struct, field)                                   \
  template <>                                                                        \
  struct FirstVersion<Struct> {                                                      \
    static constexpr size_t kSize = offsetof(Struct, field) + sizeof(Struct::field); \
  }
KVX_FIRST_VERSION_ENDS_WITH(kvx_layer_options, window);
KVX_FIRST_VERSION_ENDS_WITH(kvx_sparse_options, layer_offset);
KVX_FIRST_VERSION_ENDS_WITH(kvx_cache_options, spill_to_host);
KVX_FIRST_VERSION_ENDS_WITH(kvx_stats, prefix_hit_tokens);
KVX_FIRST_VERSION_ENDS_WITH(kvx_planes, static_scales);
KVX_FIRST_VERSION_ENDS_WITH(kvx_attend_options, importance);
KVX_FIRST_VERSION_ENDS_WITH(kvx_plan_options, queries);
KVX_FIRST_VERSION_ENDS_WITH(kvx_draft_options, head_major);
KVX_FIRST_VERSION_ENDS_WITH(kvx_pool_options, sink_tokens);
KVX_FIRST_VERSION_ENDS_WITH(kvx_compile_options, has_alibi);
#undef KVX_FIRST_VERSION_ENDS_WITH

// Whether any version of the struct, released or still to come, can have that size.
template <class Struct>
constexpr bool is_possible_size(size_t size) {
  // A size beyond this one is taken for a field that was never set.
  constexpr size_t kMostBytes = 4096;
  const bool ends_with_a_whole_field = size % alignof(Struct) == 0;
  return size >= FirstVersion<Struct>::kSize && size <= kMostBytes && ends_with_a_whole_field;
}

// The functions below need a struct whose size is a possible one.

template <class Struct>
bool sets_unknown_field(const Struct* given) {
  const char* const bytes = reinterpret_cast<const char*>(given);
  const size_t known = std::min(given->size, sizeof(Struct));
  return std::any_of(bytes + known, bytes + given->size, [](char byte) { return byte != 0; });
}

// Returns the caller's fields, and those of `defaults` where the caller's version has none.
template <class Struct>
Struct read_struct(const Struct* given, Struct defaults) {
  std::memcpy(&defaults, given, std::min(given->size, sizeof(Struct)));
  return defaults;
}

// Sets the fields that both versions have, and zeros those that only the caller's has.
template <class Struct>
void write_struct(Struct* target, Struct values) {
  values.size = target->size;
  std::memset(target, 0, values.size);
  std::memcpy(target, &values, std::min(values.size, sizeof(Struct)));
}

}  // namespace kvx::capi
