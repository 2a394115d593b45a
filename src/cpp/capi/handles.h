// A handle is a number that is never given out twice, not an address. So a freed one, or one of the
// wrong kind, is always noticed.
#pragma once

#include <memory>

#include "kvx/cache.h"
#include "kvx/cuda.h"
#include "kvx/kvx.h"

namespace kvx::capi {

// The C++ class behind each type of handle, and what errors call it.
template <class Handle>
struct HandleKind;
template <>
struct HandleKind<kvx_cache> {
  using Object = Cache;
  static constexpr char kName[] = "cache";
};
template <>
struct HandleKind<kvx_sequence> {
  using Object = Sequence;
  static constexpr char kName[] = "sequence";
};
template <>
struct HandleKind<kvx_batch> {
  using Object = Batch;
  static constexpr char kName[] = "batch";
};
template <>
struct HandleKind<kvx_plan> {
  using Object = Plan;
  static constexpr char kName[] = "plan";
};

void* add_handle(std::shared_ptr<void> object, const char* kind);
// Returns the handle's object. It throws unless that is a live handle of that kind.
std::shared_ptr<void> find_handle(const char* function, const void* handle, const char* kind);
// Does the same, and ends the handle. A null handle is no error here, and gives null.
std::shared_ptr<void> remove_handle(const char* function, const void* handle, const char* kind);

}  // namespace kvx::capi
